"""CVAT's own XML, for images and for video, of a task or of a project with its subsets."""

import math
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdet.data.dataset import Dataset
from fastdet.data.finding import Finder
from fastdet.data.folders import image_stem
from fastdet.data.formats.base import Box, Collector, Frame, Object, Vocabulary, enclosing_box, turned_box
from fastdet.data.formats.layouts import WHOLE, Layout, files_by_split, homes, split_hints
from fastdet.data.parsing import parse_flag, parse_name, parse_number, parse_size, read_xml, reading

_MOST_FRAMES = 2_000_000

is_own = re.compile(rb"<annotations[\s>]").search


class _Image(NamedTuple):
    size: tuple[int, int] | None
    shapes: list[tuple[Any, str]]  # each with its class
    clip: str = ""
    listed: bool = True  # else it is a frame that only the task's length implies


def find(path: Path, finder: Finder) -> Layout | None:
    files, notes = (
        ({WHOLE: path}, []) if path.is_file() else files_by_split(homes(finder, path, ".xml", is_own), is_own)
    )
    splits = {}
    for name, file in files.items():
        root = read_xml(file)
        with reading(file):
            subsets = _images(root)
            declared = (label for label in root.iterfind("meta//labels/label") if not label.findtext("parent"))
            labels = list({parse_name(x.findtext("name")): 0 for x in declared if x.findtext("type") != "tag"})
        for subset, images in subsets.items():
            splits[subset if len(subsets) > 1 else name] = partial(_read, file, subset, images, labels, finder)
    return Layout(splits, notes) if splits else None


def _images(root: Any) -> dict[str, dict[str, _Image]]:
    """The images of each subset by name."""
    tasks = {task.findtext("id"): task for task in root.iterfind("meta/project/tasks/task")}
    tasks = tasks or {None: next(root.iterfind("meta"), root.makeelement("meta"))}  # of one task or job
    videos = {key for key, task in tasks.items() if task.findtext(".//mode") == "interpolation"}
    subsets: dict[str, dict[str, _Image]] = defaultdict(dict)
    for image in root.iterfind("image"):
        name, images = image.attrib["name"], subsets[image.get("subset", "default")]
        if name in images:
            raise ValueError(f"lists two images named {name!r}; give each its own name")
        shapes = [(shape, shape.get("label")) for shape in image if shape.tag != "tag"]
        clip = f"task {image.get('task_id')}" if {None, image.get("task_id")} & videos else ""
        images[name] = _Image(parse_size(image.get("height"), image.get("width")), shapes, clip)
    _add_frames(root, tasks, set() if subsets else videos, subsets)
    if not subsets:
        raise ValueError("lists no images and no tracks")
    return {subset: dict(sorted(images.items())) for subset, images in subsets.items()}


def _add_frames(root: Any, tasks: dict[Any, Any], videos: set[Any], subsets: dict[str, dict[str, _Image]]) -> None:
    """The frames that tracks pass through, and all others of `videos`. A subset numbers its tasks' frames in turn."""
    sides = ".//original_size/height", ".//original_size/width"
    sizes, offsets = {key: parse_size(*map(task.findtext, sides)) for key, task in tasks.items()}, Counter[str]()
    for track in root.iterfind("track"):
        key, frames = track.get("task_id"), subsets[track.get("subset", "default")]
        for shape in (shape for shape in track if not parse_flag(shape.get("outside"))):
            name, frame = f"frame_{int(shape.attrib['frame']):06}", _Image(sizes.get(key), [], f"task {key}")
            if frames.setdefault(name, frame).clip != frame.clip:
                raise ValueError(f"two tasks of one subset both have a {name}")
            frames[name].shapes.append((shape, track.get("label")))
    for key, task in tasks.items():
        subset = (key and task.findtext("subset")) or "default"
        start, stop = (int(task.findtext(f".//{end}_frame") or -1) for end in ("start", "stop"))
        start, step = offsets[subset] + max(start, 0), int(task.findtext(".//frame_filter", "").partition("=")[2] or 1)
        count = int(task.findtext(".//size") or (offsets[subset] + stop - start) // max(step, 1) + 1)
        offsets[subset] = start + step * count
        if key in videos and count + len(subsets[subset]) > _MOST_FRAMES:
            raise ValueError(f"a subset has over {_MOST_FRAMES:,} frames")
        for number in range(start, offsets[subset], step) if key in videos else ():
            subsets[subset].setdefault(f"frame_{number:06}", _Image(sizes[key], [], f"task {key}", listed=False))


def _read(file: Path, subset: str, images: dict[str, _Image], labels: list[str], finder: Finder) -> Dataset:
    found = finder.images(list(images), file.parent, hints=[*split_hints(file), subset])
    collector, frames = Collector("CVAT", found.notes), []
    for (name, (size, shapes, clip, listed)), image in zip(images.items(), found.paths, strict=True):
        if not listed and found.home and not image.exists():  # the XML does not say which frames were deleted
            collector.note("frames left out: no track and no image", file)
            continue
        with reading(f"{file}, image {name}"):
            objects = [Object(box, parse_name(label)) for shape, label in shapes if (box := _box(shape))]
        collector.note("shapes left out: points, lines, cuboids and empty masks", file, len(shapes) - len(objects))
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
        return _mask_box(
            [*map(parse_number, shape.attrib["rle"].split(","))], *numbers("left", "top", "width", "height")
        )
    if shape.tag == "ellipse":
        (x, y, rx, ry), angle = numbers("cx", "cy", "rx", "ry"), math.radians(degrees)
        rx, ry = (math.hypot(a * math.cos(angle), b * math.sin(angle)) for a, b in ((rx, ry), (ry, rx)))
        return x - rx, y - ry, x + rx, y + ry
    return None


def _mask_box(runs: list[float], left: float, top: float, width: float, height: float) -> Box | None:
    """Around the mask's pixels. The runs go row by row through its frame, and begin with the background."""
    if sum(runs) == (width + 1) * (height + 1):  # CVAT once wrote both a pixel short
        width, height = width + 1, height + 1
    if min(*runs, width - 1) < 0 or sum(runs) > width * height:
        raise ValueError(f"a mask's runs do not fit its frame of {width:g}×{height:g}")
    ends = np.cumsum(runs)[: len(runs) // 2 * 2].reshape(-1, 2)
    rows, columns = np.divmod(ends[ends[:, 1] > ends[:, 0]] - [0, 1], width)  # each run's first and last pixel
    columns[rows[:, 0] < rows[:, 1]] = 0, width - 1
    corners = rows.size and (left + columns.min(), top + rows.min(), left + columns.max() + 1, top + rows.max() + 1)
    return corners or None
