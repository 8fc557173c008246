"""COCO's instance annotations, as published and as CVAT, Roboflow, Label Studio and FiftyOne export them."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastdet.data.dataset import Dataset
from fastdet.data.finding import Finder
from fastdet.data.formats.base import Box, Collector, Frame, enclosing_box, turned_box
from fastdet.data.formats.layouts import WHOLE, Layout, files_by_split, homes, split_hints
from fastdet.data.parsing import (
    MAX_JSON_BYTES,
    each,
    id_key,
    parse_flag,
    parse_id,
    parse_name,
    parse_number,
    parse_size,
    parse_xywh,
    read_bytes,
    read_json,
    reading,
)

_Content = tuple[dict[str, Any], dict[str, Any], np.ndarray]  # images and categories by id, and the table of objects

_LARGE_BYTES = 1 << 20
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")

is_own = re.compile(rb'(?s)\A[^\[{]*\{.*?("(images|annotations)"\s*:\s*\[\s*[{\]]|"image_id"\s*:)').search


def find(path: Path, finder: Finder) -> Layout | None:
    if path.is_file():
        return Layout({WHOLE: partial(_read, path, finder)})
    found = homes(finder, path, ".json", is_own)
    for home in found:
        if any(file.name.startswith("instances") for file in home.files):
            home.files[:] = [file for file in home.files if not _OTHER_TASKS.match(file.name)]
    files, notes = files_by_split(found, is_own)
    return Layout({name: partial(_read, file, finder) for name, file in files.items()}, notes) if files else None


def _read(file: Path, finder: Finder) -> Dataset:
    with reading(file):
        images, categories, table = _read_plain(file) or _read_any(file)
        names = [str(entry.get("file_name") or entry.get("coco_url") or key) for key, entry in images.items()]
    found = finder.images(names, file.parent, hints=split_hints(file))
    frames = each(f"{file}, image number", zip(images.values(), found.paths, strict=True), partial(_frame, file))
    with reading(f"{file}, categories"):
        class_names = [parse_name(entry["name"]) for entry in categories.values()]
        ids = [parse_id(entry["id"]) for entry in categories.values()]
    dataset = Collector("COCO", found.notes).from_table(frames, table, class_names, ids)
    return _without_group_entry(dataset, list(categories.values()))


def _read_plain(file: Path) -> _Content | None:
    """What `_read_any` gives, several times as fast, for a large file that has nothing unusual in it."""
    if file.stat().st_size < _LARGE_BYTES:
        return None
    from fastdet.data.formats import coco_plain

    if (content := coco_plain.decode(read_bytes(file, MAX_JSON_BYTES))) is None:
        return None
    images, categories = _images_and_categories(file, content)
    table = coco_plain.table(content["annotations"], list(images.values()), list(categories.values()))
    return None if table is None else (images, categories, table)


def _read_any(file: Path) -> _Content:
    content = read_json(file)
    if isinstance(content, list) and content and "image_id" in content[0]:
        raise ValueError("holds detection results, not annotations")
    if not isinstance(content, dict):
        raise ValueError("holds neither COCO's annotations nor those of another format that fastdet reads")
    images, categories = _images_and_categories(file, content)
    return images, categories, _table(file, content.get("annotations") or [], images, categories)


def _images_and_categories(file: Path, content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both by id. Categories come in order of id, so that two files of one set number them alike."""
    images, categories = _by_id(file, content["images"], "image"), _by_id(file, content["categories"], "category")
    if not images:
        raise ValueError("lists no images")
    return images, dict(sorted(categories.items(), key=lambda item: (len(item[0]), item[0])))


def _by_id(file: Path, entries: list[Any], kind: str) -> dict[str, Any]:
    def add(entry: Any) -> None:
        if found.setdefault(id_key(entry["id"]), entry) != entry:
            raise ValueError(f"an earlier {kind} has the id {entry['id']!r} too")

    found: dict[str, Any] = {}
    each(f"{file}, {kind} number", list(entries), add)
    return found


def _frame(file: Path, pair: tuple[Any, Path]) -> Frame:
    entry, image = pair
    size = parse_size(entry.get("height"), entry.get("width"))
    return Frame(parse_id(entry["id"]), image, file, size, (), str(entry.get("video_id", "")))


def _table(file: Path, entries: list[Any], images: Mapping[str, Any], categories: Mapping[str, Any]) -> np.ndarray:
    """The annotations as `Collector.from_table` takes them."""
    positions, labels = ({key: i for i, key in enumerate(keys)} for keys in (images, categories))

    def row(entry: Any) -> tuple[float, ...]:
        image, category = id_key(entry["image_id"]), id_key(entry["category_id"])
        if image not in positions:
            raise ValueError(f"image_id {image} is not among the file's images")
        if category not in labels:
            raise ValueError(f"category_id {category} is not among the file's categories")
        flags = parse_flag(entry.get("difficult")), parse_flag(entry.get("iscrowd"))
        box = turned_box(_box(entry), _rotation(entry))
        return positions[image], labels[category], *box, *flags, parse_number(entry.get("area") or 0)

    return np.array(each(f"{file}, annotation number", entries, row))


def _box(entry: dict[str, Any]) -> Box:
    polygons = entry.get("segmentation")
    if not entry.get("bbox") and polygons and isinstance(polygons, list):
        points = [parse_number(value) for polygon in polygons for value in polygon]
        return enclosing_box(zip(points[0::2], points[1::2], strict=True))
    return parse_xywh(entry["bbox"])


def _rotation(entry: dict[str, Any]) -> float:
    """CVAT writes a rotated box as it was before the turn, and the angle among its attributes."""
    attributes = entry.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) and not entry.get("segmentation") else 0
    return parse_number(degrees) if type(degrees) in (int, float) else 0


def _without_group_entry(dataset: Dataset, categories: list[Any]) -> Dataset:
    """Roboflow lists the project first, as the others' supercategory and with no objects. It is not a class."""
    if len(categories) < 2 or any(entry.get("supercategory") != categories[0]["name"] for entry in categories[1:]):
        return dataset
    if categories[0].get("supercategory") != "none" or any((r.labels == 0).any() for r in dataset.records):
        return dataset
    return dataset.relabel(dataset.class_names[1:], {label: label - 1 for label in range(1, len(categories))})
