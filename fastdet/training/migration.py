"""Runs that an earlier release began. All that is known about how those releases read data is in this file.

A run goes on with its own images, as they are read today. A run of fastdet 0.1.0 lists none, but its record says how
they were chosen, and has a fingerprint of their boxes that can confirm a guess.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fastdet.data import DataOptions, Dataset, DataSource, Record
from fastdet.data.classes import align_classes, select_classes
from fastdet.data.folders import Folders
from fastdet.data.formats.base import Box, turned_box
from fastdet.data.formats.layouts import WHOLE
from fastdet.data.identity import digests
from fastdet.data.parsing import parse_number, parse_xywh
from fastdet.data.source import DEFAULT_VAL_FRACTION
from fastdet.errors import FastdetError
from fastdet.files import write_json
from fastdet.training.folder import RUN_FORMAT, RunFolder
from fastdet.training.images import Seen, as_listed, fingerprint, list_of

_Sets = tuple[Dataset, Dataset]

_READ_DIFFERENTLY_IN_FORMAT_2 = ("CVAT", "KITTI", "LabelMe", "VisDrone")
_FIRST_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}


def migrated(folder: RunFolder, origin: Mapping[str, Any], train_set: Dataset, val_set: Dataset) -> dict[str, Any]:
    """The record of a run that is about to resume on these sets, which `origin` says how to open.

    An older one is brought up to date on the disk, if the sets hold the run's images. Else it stays as it is.
    """
    record = folder.read_record()
    if (version := record.get("format", 1)) > RUN_FORMAT:
        raise FastdetError(
            f"{folder.record} has format {version}, newer than the {RUN_FORMAT} known here: upgrade fastdet"
        )
    read_as_first = version == 1 or record["origin"].get("version") == 1
    if version == RUN_FORMAT:
        return record
    if record["data"] == fingerprint(train_set, val_set):
        return _updated(folder, record, folder.read_images() or list_of(train_set, val_set), (train_set, val_set))
    if not (listed := folder.read_images()):
        if not read_as_first or not (sets := _first_sets(record, origin) or _first_sets(record, record["origin"])):
            return record
        listed = list_of(*sets)
    folders, images = Folders(), [Path(path) for side in ("train", "validation") for _, path in listed[side]]
    drawings = sum(image.name in folders.listing(image.parent).outputs for image in images)  # once taken for images
    if read_as_first or drawings or train_set.format in _READ_DIFFERENTLY_IN_FORMAT_2:
        own = as_listed(listed, marked := record | {"migrated": True}, train_set, val_set)
        if all(own) and sum(map(len, own)) >= len(images) - drawings:
            return _updated(folder, marked, listed, own)
    return record


def _updated(folder: RunFolder, record: dict[str, Any], listed: dict[str, Any], sets: _Sets) -> dict[str, Any]:
    write_json(folder.images, listed)
    write_json(folder.record, record := record | {"format": RUN_FORMAT, "data": fingerprint(*sets)})
    return record


def options_to_resume(record: Mapping[str, Any], options: DataOptions) -> DataOptions:
    """With `rename` alone, fastdet 0.1.0 kept all of Cityscapes' classes. Its `origin` names no `format`."""
    keeps_all = options.rename and not options.classes and "format" not in record["origin"]
    return replace(options, classes=record["class_names"]) if keeps_all else options


def seen_by(record: Mapping[str, Any], path: str, image_folder: str | None) -> Seen | None:
    """What a run of 0.1.0 saw, from its data where the record says that it was, or else at `path`.

    If that set has changed since, all of its training split counts as trained on. None if it is in neither place.
    """
    origin = record["origin"]
    origins = origin, origin | {"data": path, "images": image_folder or origin.get("images")}
    for each in origins:
        if (sets := _first_sets(record, each)) and sets[0].records[0].image.exists():
            return Seen.from_list(list_of(*sets))
    for each in origins if "data" in origin else ():
        with suppress(FastdetError):
            if Path(each["data"]).resolve().name == Path(origin["data"]).resolve().name:
                source = DataSource(each["data"], _options(each))
                trained = source.parse(origin.get("split") or source.training_split)
                return Seen(frozenset(digests(trained)) - {""}, frozenset())
    return None


def _options(origin: Mapping[str, Any]) -> DataOptions:
    return DataOptions(**{field.name: origin[field.name] for field in fields(DataOptions) if field.name in origin})


def _first_sets(record: Mapping[str, Any], origin: Mapping[str, Any]) -> _Sets | None:
    """The two sets as 0.1.0 read them, if `origin` leads to those that the record has the fingerprint of."""
    with suppress(FastdetError):
        for guess in _guesses(origin) if "data" in origin else ():
            with suppress(FastdetError):
                if fingerprint(*(sets := guess())) == record["data"]:
                    return sets
    return None


def _guesses(origin: Mapping[str, Any]) -> Iterator[Callable[[], _Sets]]:
    options = _options(origin)
    source, fraction = DataSource(origin["data"], options), options.val_fraction or DEFAULT_VAL_FRACTION

    @cache
    def drawn(split: str | None) -> Dataset:
        return source.draw(_first_reading(source, split or source.training_split))

    def separate() -> _Sets:
        train_set, path = drawn(origin.get("split")), origin.get("val_data")
        other = DataSource(path, replace(options, images=None, format=None)) if path else source
        val_set = _first_reading(other, origin.get("val_split") or other.evaluation_splits()[0])
        return train_set, align_classes(val_set, train_set.class_names)

    yield lambda: drawn(origin.get("split")).split(fraction, options.seed)
    yield separate
    yield lambda: drawn(WHOLE).split(fraction, options.seed)  # it could take two splits for one folder


def _first_reading(source: DataSource, split: str) -> Dataset:
    """0.1.0 kept repeated boxes, knew no clips and fewer kinds of image, and took every box as it was written."""
    dataset, options, written = source.parse(split), source.options, cache(_written_boxes)
    records = [replace(record, clip="") for record in dataset.records]
    if dataset.format == "YOLO":
        records = [record for record in records if record.image.suffix.lower() in _FIRST_SUFFIXES]
    if dataset.format in ("BDD100k", "COCO"):
        records = [_with_boxes(record, written(record.source)) for record in records]
    rtts = dataset.format == "Cityscapes" and not options.classes and not options.rename
    return select_classes(replace(dataset, records=records), ["rtts"] if rtts else options.classes, options.rename)


def _written_boxes(file: Path) -> dict[Box, Box]:
    """From today's reading of each BDD100k box, and of each rotated COCO box, to its corners in the file."""
    boxes: dict[Box, Box] = {}

    def note(entry: dict[str, Any]) -> dict[str, Any]:
        with suppress(KeyError, TypeError, ValueError):
            if entry.get("box2d"):
                x1, y1, x2, y2 = (parse_number(entry["box2d"][key]) for key in ("x1", "y1", "x2", "y2"))
                boxes[x1, y1, x2 + 1, y2 + 1] = x1, y1, x2, y2
            elif "attributes" in entry and (degrees := entry["attributes"]["rotation"]):
                boxes[turned_box(parse_xywh(entry["bbox"]), degrees)] = parse_xywh(entry["bbox"])
        return entry

    json.loads(file.read_bytes(), object_hook=note)
    return boxes


def _with_boxes(record: Record, written: Mapping[Any, Box]) -> Record:
    boxes = np.array([written.get(tuple(box), box) for box in record.boxes.tolist()]).reshape(-1, 4)
    return replace(record, boxes=boxes).keep((boxes[:, 2:] > np.maximum(boxes[:, :2], 0)).all(1))
