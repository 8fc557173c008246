"""With the network's time taken away, how well `fastdet eval` and `detect --no-draw` keep up with decoding JPEGs.

`predict` answers at once with 100 boxes an image. A command's time is its time on all the images, less its time on a
few, which leaves out starting and loading the model. The yardstick is Pillow decoding the same files on every core.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from fastdet.data import list_images, write_image
from fastdet.errors import FastdetError
from harness import inputs, options
from harness.case import Case, Measured, Setting, Suite
from harness.commands import replaying, run_command, save_small_model
from harness.machine import cores
from harness.results import DECODING, OURS, Entry
from harness.targets import Target
from harness.timing import interleave, wall_seconds
from libraries import OBJECTS

CLASSES, DETECTIONS, FEW, IMAGES_PER_CORE = 80, 100, 8, 250


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=Path, metavar="DIR", help="JPEG photographs (default: generated, 640×480)")
    parser.add_argument("--count", type=options.positive_int, help=f"images (default: {IMAGES_PER_CORE} for each core)")


def distinct_jpegs(photographs: Path | None, folder: Path) -> list[Path]:
    """Generated ones have a sensor's noise, with which they take about as many bytes as COCO's."""
    if photographs:
        paths = [path for path in list_images([photographs]) if path.suffix.lower() in (".jpg", ".jpeg")][:200]
        if not paths:
            raise FastdetError(f"{photographs} holds no JPEG")
        return [Path(shutil.copy(path, folder / f"{index}.jpg")) for index, path in enumerate(paths)]
    paths = [folder / f"{index}.jpg" for index in range(16)]
    for path in paths:
        write_image((inputs.generated_image(480, 640) + 10 * torch.randn(480, 640)).clamp(0, 255).byte(), path)
    return paths


def write_set(folder: Path, sources: Sequence[Path], count: int) -> list[Path]:
    """`count` links to the `sources` in turn, and `annotations.json` in COCO's format."""
    (folder / "images").mkdir(parents=True)
    paths, images = [folder / f"images/{index:06}.jpg" for index in range(count)], []
    annotations: list[dict[str, object]] = []
    for index, path in enumerate(paths):
        os.link(sources[index % len(sources)], path)
        with Image.open(path) as image:
            images.append({"id": index, "file_name": path.name, "height": image.height, "width": image.width})
        for x1, y1, x2, y2 in inputs.object_boxes(OBJECTS, image.height, image.width).tolist():
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": len(annotations) % CLASSES + 1}
            annotations.append({"id": len(annotations) + 1, "image_id": index, **box})
    categories = [{"id": label + 1, "name": str(label)} for label in range(CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return paths


def decode(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def keep_up(args: argparse.Namespace, command: str, setting: Setting) -> Measured:
    count = args.count or IMAGES_PER_CORE * cores()
    scores = inputs.distinct_scores(DETECTIONS).sort(descending=True).values
    found = [
        {"boxes": inputs.object_boxes(DETECTIONS, 480, 640), "scores": scores**power, "labels": labels}
        for power, labels in enumerate(torch.randint(CLASSES, (16, DETECTIONS)), 1)
    ]
    with tempfile.TemporaryDirectory() as name, multiprocessing.get_context("fork").Pool(cores()) as pool:
        folder = Path(name)
        sources, checkpoint = distinct_jpegs(args.images, folder), save_small_model(folder, CLASSES)
        sets = {size: write_set(folder / str(size), sources, size) for size in (FEW, FEW + count)}

        def run(size: int) -> None:
            images = folder / f"{size}/images"
            with tempfile.TemporaryDirectory() as out, replaying(found) as batches:
                own = {
                    "eval": ["--data", images.with_name("annotations.json"), "--image-folder", images, "--json"],
                    "detect": [images, "--no-draw", "--out", out],
                }
                run_command(command, checkpoint, *own[command], "--device", setting.device)
            if sum(batches) != size:
                raise FastdetError(f"fastdet {command} gave `predict` {sum(batches):,} of {size:,} images")

        run(FEW)
        calls = [partial(run, FEW), partial(run, FEW + count), partial(pool.map, decode, sets[FEW + count][FEW:], 8)]
        clock = partial(wall_seconds, device=setting.device)
        few, whole, decoding = (
            t["median_ms"] for t in interleave(calls, clock, 0, min_rounds=setting.rounds, min_calls=1)
        )
        kilobytes = sum(path.stat().st_size for path in sources) / len(sources) / 1e3
    times = {OURS: whole - few, DECODING: decoding}
    entries = [Entry(library, figures={"fps": count * 1e3 / ms, "median_ms": ms}) for library, ms in times.items()]
    kind = "photographs" if args.images else "generated JPEGs"
    return Measured(f"{count:,} {kind} of {kilobytes:.0f} kB, {cores()} cores", entries)


def cases(args: argparse.Namespace) -> list[Case]:
    targets = [Target(DECODING, 0.8)]
    return [
        Case(command, f"`fastdet {words}`", partial(keep_up, args, command), targets, targets, fp32_only=True)
        for command, words in {"eval": "eval", "detect": "detect --no-draw"}.items()
    ]


SUITE = Suite(cases, add_options)
