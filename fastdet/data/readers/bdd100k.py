"""BDD100k's labels: the 2018 and 2020 detection files, Scalabel exports, and files of one video or one image."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, image_stem, parts
from fastdet.data.parsing import parse_flag, parse_name, parse_number, parse_size, reading
from fastdet.data.readers.base import Collector, Object, Vocabulary

_SIGNS = ("traffic light", "traffic sign")
_CLASSES_2020 = ("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle", *_SIGNS)
_CLASSES_2018 = ("person", "rider", "car", "truck", "bus", "train", "motor", "bike", *_SIGNS)
# Look-alikes, on which the benchmark counts a detection of the class neither right nor wrong.
_DISTRACTORS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}


class _Frame(NamedTuple):
    name: str
    video: str
    source: Path
    size: tuple[int, int] | None
    objects: list[tuple[str, tuple[float, float, float, float], bool]]  # name, box, crowd
    boxless: int


def read(contents: Iterable[tuple[Path, Any]], folders: Folders, hints: Sequence[str]) -> Dataset:
    """The set in parsed files. `hints` are the likely names of its image folder."""
    frames = [frame for file, content in contents for frame in _frames(file, content)]
    names = [name for frame in frames for name, _, _ in frame.objects]
    vocabulary = Vocabulary(names, _standard_classes({name.casefold() for name in names}))
    paths = [f"{frame.video}/{frame.name}" for frame in frames]
    hints = [f"{kind}/{hint}" for hint in hints for kind in ("100k", "track", "10k", ".")]
    home = folders.image_home(frames[0].source.parent, paths, hints) if frames else Path()
    collector = Collector()
    for frame, path in zip(frames, paths, strict=True):
        objects = [Object(b, vocabulary.label(n, frame.source, collector), iscrowd=c) for n, b, c in frame.objects]
        image = folders.find_image(home, path) or home.joinpath(*parts(path))
        collector.add(image_stem(image.name), image, frame.source, frame.size, objects)
        if frame.boxless:
            collector.note("labels left out: no box2d (lanes and areas)", frame.source, frame.boxless)
    return collector.dataset("BDD100k", vocabulary.names)


def _standard_classes(used: set[str]) -> Sequence[str]:
    """A release's full class list, so that labels do not depend on which classes a split happens to hold."""
    return next((classes for classes in (_CLASSES_2020, _CLASSES_2018) if used <= set(classes)), ())


def _frames(file: Path, content: Any) -> Iterator[_Frame]:
    size: dict[str, Any] = {}
    with reading(file):
        if isinstance(content, dict) and "name" in content and "frames" in content:  # 2018: one image, no suffix
            content = [{"name": content["name"], "labels": frame.get("objects")} for frame in content["frames"][:1]]
        elif isinstance(content, dict) and "frames" in content:
            size, content = (content.get("config") or {}).get("imageSize") or {}, content["frames"]
        elif isinstance(content, dict):
            content = [content]
        entries = list(content)
    for number, entry in enumerate(entries, 1):
        with reading(f"{file}, frame number {number}"):
            labels, stated = entry.get("labels") or [], entry.get("size") or size
            objects = [_object(label) for label in labels if label.get("box2d")]
            yield _Frame(
                entry["name"].strip(),
                entry.get("videoName") or entry.get("video_name") or "",
                file,
                parse_size(stated.get("height"), stated.get("width")),
                objects,
                len(labels) - len(objects),
            )


def _object(label: dict[str, Any]) -> tuple[str, tuple[float, float, float, float], bool]:
    name, attributes = parse_name(label["category"]), label.get("attributes") or {}
    x1, y1, x2, y2 = (parse_number(label["box2d"][key]) for key in ("x1", "y1", "x2", "y2"))
    crowd = name in _DISTRACTORS or any(parse_flag(attributes.get(key)) for key in ("crowd", "Crowd", "ignored"))
    return _DISTRACTORS.get(name, name), (x1, y1, x2, y2), crowd
