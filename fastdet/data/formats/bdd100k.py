"""BDD100k's labels: the 2018 and 2020 detection files, Scalabel exports, and files of one video or one image."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from fastdet.data.dataset import Dataset
from fastdet.data.finding import Finder
from fastdet.data.folders import image_stem, split_word
from fastdet.data.formats.base import Collector, Frame, Object, Vocabulary
from fastdet.data.formats.layouts import WHOLE, Layout, files_by_split, homes, homes_by_split, split_hints
from fastdet.data.parsing import each, parse_flag, parse_name, parse_number, parse_size, read_json, reading

_SIGNS = ("traffic light", "traffic sign")
_CLASSES_2020 = ("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle", *_SIGNS)
_CLASSES_2018 = ("person", "rider", "car", "truck", "bus", "train", "motor", "bike", *_SIGNS)
# Look-alikes, on which the benchmark counts a detection of the class neither right nor wrong.
_DISTRACTORS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}

is_own = re.compile(rb'"(box2d|poly2d|videoname)"\s*:').search


def find(path: Path, finder: Finder) -> Layout | None:
    if path.is_file():
        return Layout({WHOLE: partial(_read, [path], finder)})
    found = homes(finder, path, ".json", is_own)
    named = [home for home in found if any(split_word(file.stem) for file in home.files[:20])]
    files, notes = files_by_split(named, is_own)
    splits = {name: [file] for name, file in files.items()}
    if not splits:  # a file for each image or video
        folders, notes = homes_by_split(found)
        splits = {name: home.files for name, home in folders.items()}
    return Layout({name: partial(_read, files, finder) for name, files in splits.items()}, notes) if splits else None


def _read(files: list[Path], finder: Finder) -> Dataset:
    collector = Collector("BDD100k")
    frames = [frame for file in files for frame in _frames(file, collector)]
    hints = [f"{kind}/{hint}" for hint in split_hints(files[0]) for kind in ("100k", "track", "10k", ".")]
    # Tracking sets keep each video's frames in a folder. Others name the video, but have no such folder.
    found = finder.images([f"./{frame.clip}/{frame.id}" for frame in frames], files[0].parent, hints=hints)
    if not found.home and len({frame.id for frame in frames}) == len(frames):
        flat = finder.images([str(frame.id) for frame in frames], files[0].parent, hints=hints)
        found = flat if flat.home else found
    collector.notes += found.notes
    pairs = zip(frames, found.paths, strict=True)
    frames = [frame._replace(id=image_stem(image.name), image=image) for frame, image in pairs]
    objects = (item for frame in frames for item in frame.objects)
    return collector.dataset(frames, Vocabulary(objects, _CLASSES_2020, _CLASSES_2018))


def _frames(file: Path, collector: Collector) -> list[Frame]:
    """With each image's name as its id, and no image yet."""

    def frame(entry: Any) -> Frame:
        labels, stated = entry.get("labels") or [], entry.get("size") or size
        objects = [_object(label) for label in labels if label.get("box2d")]
        collector.note("labels left out: no box2d (lanes and areas)", file, len(labels) - len(objects))
        video = entry.get("videoName") or entry.get("video_name") or ""
        return Frame(
            entry["name"].strip(), file, file, parse_size(stated.get("height"), stated.get("width")), objects, video
        )

    content, size = read_json(file), dict[str, Any]()
    with reading(file):
        if isinstance(content, dict) and "name" in content and "frames" in content:  # 2018: one image, no suffix
            content = [{"name": content["name"], "labels": frame.get("objects")} for frame in content["frames"][:1]]
        elif isinstance(content, dict) and "frames" in content:
            size, content = (content.get("config") or {}).get("imageSize") or {}, content["frames"]
        return each(f"{file}, frame number", [content] if isinstance(content, dict) else list(content), frame)


def _object(label: dict[str, Any]) -> Object:
    name, attributes = parse_name(label["category"]), label.get("attributes") or {}
    x1, y1, x2, y2 = (parse_number(label["box2d"][key]) for key in ("x1", "y1", "x2", "y2"))
    crowd = name in _DISTRACTORS or any(parse_flag(attributes.get(key)) for key in ("crowd", "Crowd", "ignored"))
    # Scalabel's x2 and y2 are the last pixels inside the box.
    return Object((x1, y1, x2 + 1, y2 + 1), _DISTRACTORS.get(name, name), iscrowd=crowd)
