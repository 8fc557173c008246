"""COCO's instance annotations, as published and as CVAT, Roboflow, Label Studio and FiftyOne export them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, parts
from fastdet.data.parsing import (
    enclosing_box,
    id_key,
    parse_flag,
    parse_id,
    parse_name,
    parse_number,
    parse_size,
    parse_xywh,
    reading,
)
from fastdet.data.readers.base import Collector, Object
from fastdet.errors import FastdetError


def read(file: Path, content: dict[str, Any], folders: Folders, hints: Sequence[str]) -> Dataset:
    """The set in a parsed file. `hints` are the likely names of its image folder."""
    with reading(file):
        images, categories = _by_id(file, content["images"], "image"), _by_id(file, content["categories"], "category")
        objects = _objects(file, content.get("annotations") or [], images, list(categories))
        names = [str(entry.get("file_name") or entry.get("coco_url") or key) for key, entry in images.items()]
    home = folders.image_home(file.parent, names, hints)
    collector = Collector()
    for (key, entry), name in zip(images.items(), names, strict=True):
        with reading(f"{file}, image {key}"):
            image = _absolute(name) or folders.find_image(home, name) or home.joinpath(*parts(name))
            size = parse_size(entry.get("height"), entry.get("width"))
            collector.add(parse_id(entry["id"]), image, file, size, objects[key])
    with reading(f"{file}, categories"):
        class_names = [parse_name(entry["name"]) for entry in categories.values()]
        dataset = collector.dataset("COCO", class_names, [parse_id(entry["id"]) for entry in categories.values()])
        return _without_group_entry(dataset, list(categories.values()))


def _absolute(name: str) -> Path | None:
    return Path(name) if name.startswith("/") and Path(name).is_file() else None


def _by_id(file: Path, entries: list[Any], kind: str) -> dict[str, Any]:
    """The entries by id. Categories come in order of id, so that two files of one set number them alike."""
    found: dict[str, Any] = {}
    for number, entry in enumerate(entries, 1):
        with reading(f"{file}, {kind} number {number}"):
            if found.setdefault(id_key(entry["id"]), entry) != entry:
                raise ValueError(f"an earlier {kind} has the id {entry['id']!r} too")
    return dict(sorted(found.items(), key=lambda item: (len(item[0]), item[0]))) if kind == "category" else found


def _objects(file: Path, entries: list[Any], images: dict[str, Any], categories: list[str]) -> dict[str, list[Object]]:
    labels = {key: label for label, key in enumerate(categories)}
    objects: dict[str, list[Object]] = {key: [] for key in images}
    for number, entry in enumerate(entries, 1):
        with reading(f"{file}, annotation number {number}"):
            image, category = id_key(entry["image_id"]), id_key(entry["category_id"])
            if image not in objects:
                raise ValueError(f"image_id {image} is not among the file's images")
            if category not in labels:
                raise ValueError(f"category_id {category} is not among the file's categories")
            area = max(parse_number(entry.get("area") or 0), 0)
            flags = parse_flag(entry.get("difficult")), parse_flag(entry.get("iscrowd"))
            objects[image].append(Object(_box(entry), labels[category], *flags, area))
    if not images:
        raise FastdetError(f"{file}: lists no images")
    return objects


def _box(entry: dict[str, Any]) -> tuple[float, float, float, float]:
    polygons = entry.get("segmentation")
    if not entry.get("bbox") and polygons and isinstance(polygons, list):
        points = [parse_number(value) for polygon in polygons for value in polygon]
        return enclosing_box(points[0::2], points[1::2])
    return parse_xywh(entry["bbox"])


def _without_group_entry(dataset: Dataset, categories: list[Any]) -> Dataset:
    """Roboflow lists the project first, as the others' supercategory and with no objects. It is not a class."""
    if len(categories) < 2 or any(entry.get("supercategory") != categories[0]["name"] for entry in categories[1:]):
        return dataset
    if categories[0].get("supercategory") != "none" or any((r.labels == 0).any() for r in dataset.records):
        return dataset
    return dataset.relabel(dataset.class_names[1:], {label: label - 1 for label in range(1, len(categories))})
