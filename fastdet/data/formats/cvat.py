"""CVAT's own XML, for images and for video, of a task or of a project with its subsets."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastdet.data.dataset import Dataset
from fastdet.data.finding import Finder
from fastdet.data.folders import image_stem
from fastdet.data.formats.base import Box, Collector, Frame, Object, Vocabulary, enclosing_box, turned_box
from fastdet.data.formats.layouts import WHOLE, Layout, files_by_split, homes, split_hints
from fastdet.data.parsing import parse_flag, parse_name, parse_number, parse_size, read_xml, reading

is_own = re.compile(rb"<annotations[\s>]").search


class _Image(NamedTuple):
    size: tuple[int, int] | None
    shapes: list[tuple[Any, str]]  # each with its class
    clip: str = ""


def find(path: Path, finder: Finder) -> Layout | None:
    files, notes = (
        ({WHOLE: path}, []) if path.is_file() else files_by_split(homes(finder, path, ".xml", is_own), is_own)
    )
    splits = {}
    for name, file in files.items():
        root = read_xml(file)
        with reading(file):
            subsets = _images(root)
            labels = [parse_name(label.text) for label in root.iterfind("meta//labels/label/name")]
        for subset, images in subsets.items():
            splits[subset if len(subsets) > 1 else name] = partial(_read, file, subset, images, labels, finder)
    return Layout(splits, notes) if splits else None


def _images(root: Any) -> dict[str, dict[str, _Image]]:
    """The images of each subset by name. A video's are the frames that a track passes through."""
    subsets: dict[str, dict[str, _Image]] = defaultdict(dict)
    for image in root.iterfind("image"):
        shapes = [(shape, shape.get("label")) for shape in image if shape.tag != "tag"]
        size = parse_size(image.get("height"), image.get("width"))
        subsets[image.get("subset", "default")][image.attrib["name"]] = _Image(size, shapes)
    for track in root.iterfind("track"):
        task = next((t for t in root.iterfind("meta//task") if t.findtext("id") == track.get("task_id")), root)
        size = parse_size(*(task.findtext(f".//original_size/{side}") for side in ("height", "width")))
        for shape in (shape for shape in track if not parse_flag(shape.get("outside"))):
            name, frame = f"frame_{int(shape.attrib['frame']):06}", _Image(size, [], track.get("task_id", "video"))
            subsets[track.get("subset", "default")].setdefault(name, frame).shapes.append((shape, track.get("label")))
    if not subsets:
        raise ValueError("lists no images and no tracks")
    return {subset: dict(sorted(images.items())) for subset, images in subsets.items()}


def _read(file: Path, subset: str, images: dict[str, _Image], labels: list[str], finder: Finder) -> Dataset:
    found = finder.images(list(images), file.parent, hints=[*split_hints(file), subset])
    collector, frames = Collector("CVAT", finder, found.notes), []
    for (name, (size, shapes, clip)), image in zip(images.items(), found.paths, strict=True):
        with reading(f"{file}, image {name}"):
            objects = [Object(box, parse_name(label)) for shape, label in shapes if (box := _box(shape))]
        collector.note("shapes left out: points, lines and cuboids", file, len(shapes) - len(objects))
        frames.append(Frame(image_stem(name), image, file, size, objects, clip))
    return collector.dataset(frames, Vocabulary((item for frame in frames for item in frame.objects), labels))


def _box(shape: Any) -> Box | None:
    def numbers(*names: str) -> list[float]:
        return [parse_number(shape.attrib[name]) for name in names]

    degrees = parse_number(shape.get("rotation", 0))
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return turned_box((x1, y1, x2, y2), degrees)
    if shape.tag == "polygon":
        return enclosing_box([*map(parse_number, point.split(","))] for point in shape.attrib["points"].split(";"))
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "ellipse":
        (x, y, rx, ry), cos, sin = (
            numbers("cx", "cy", "rx", "ry"),
            *(f(math.radians(degrees)) for f in (math.cos, math.sin)),
        )
        rx, ry = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
        return x - rx, y - ry, x + rx, y + ry
    return None
