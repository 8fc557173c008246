"""A generated set of shapes on clutter, for trying things out with no data at hand."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw

DEMO = "demo"

_SPLITS = {"train": 128, "val": 32, "test": 32}
_CLASSES = ("circle", "square", "triangle")
_WIDTH, _HEIGHT = 320, 256

_Box = tuple[int, int, int, int]


def demo_folder() -> Path:
    """The set in COCO's layout. It is the same every time, and lasts as long as the process."""
    return Path(_generate().name)


@cache
def _generate() -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory(prefix="fastdet-demo-")
    for split, count in _SPLITS.items():
        folder = Path(directory.name, split)
        folder.mkdir()
        images, annotations = [], []
        for index in range(count):
            name = f"{split}_{index:03}"
            picture, objects = _scene(random.Random(name))
            picture.save(folder / f"{name}.jpg", quality=90)
            images.append({"id": name, "file_name": f"{name}.jpg", "width": _WIDTH, "height": _HEIGHT})
            for label, (x1, y1, x2, y2) in objects:
                annotations.append({"image_id": name, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
        categories = [{"id": label, "name": name} for label, name in enumerate(_CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations.json").write_text(json.dumps(content))
    return directory


def _scene(generator: random.Random) -> tuple[Image.Image, list[tuple[int, _Box]]]:
    patches = Image.frombytes("RGB", (5, 4), bytes(generator.randint(20, 110) for _ in range(60)))
    picture = patches.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(picture)
    for _ in range(6):
        ends = [generator.randrange(side) for side in (_WIDTH, _HEIGHT) * 2]
        draw.line(ends, fill=_colour(generator, 40, 140), width=2)
    objects: list[tuple[int, _Box]] = []
    for _ in range(generator.randint(2, 6)):
        side = generator.randint(36, 120)
        x, y = generator.randrange(_WIDTH - side), generator.randrange(_HEIGHT - side)
        if all(x >= x2 or y >= y2 or x + side <= x1 or y + side <= y1 for _, (x1, y1, x2, y2) in objects):
            objects.append((generator.randrange(len(_CLASSES)), (x, y, x + side, y + side)))
            _draw_shape(draw, *objects[-1], _colour(generator, 130, 255))
    return picture, objects


def _colour(generator: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(generator.randint(low, high) for _ in range(3))


def _draw_shape(draw: ImageDraw.ImageDraw, label: int, box: _Box, colour: tuple[int, ...]) -> None:
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1  # Pillow's corners are inclusive
    if _CLASSES[label] == "circle":
        draw.ellipse((left, top, right, bottom), fill=colour)
    elif _CLASSES[label] == "square":
        draw.rectangle((left, top, right, bottom), fill=colour)
    else:
        draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill=colour)
