"""COCO-style results: a JSON list with an `image_id`, `category_id`, `bbox` and `score` for each detection."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet.data.classes import listing, match_classes
from fastdet.data.dataset import LEFT_OUT, Dataset, Id
from fastdet.data.parsing import each, id_key, parse_name, parse_number, parse_xywh, read_json, reading
from fastdet.errors import FastdetError
from fastdet.evaluation.file_names import match_files
from fastdet.evaluation.pairs import ImageDetections

_ELSEWHERE = "If they stand for its images, as fogged copies do, give their folder with --image-folder"


def coco_results(
    detections: Sequence[ImageDetections],
    images: Sequence[Path],
    class_names: Sequence[str],
    *,
    category_ids: Sequence[Id] | None = None,
    dataset: Dataset | None = None,
) -> list[dict[str, Any]]:
    """Converts detections to COCO-style result rows for `json.dump`.

    Each row also has a `file_name` and a `category_name`, so that it can be scored against any data set.

    Args:
        detections: A dict of `boxes [N, 4]`, `scores [N]` and `labels [N]` for each image, as `predict` returns them.
        images: The images' files. An image's id is its name without the suffix, as a number if it is one.
        class_names: The model's class names, in label order.
        category_ids: The category id of each label. By default the label itself.
        dataset: A data set whose annotation files supply the image ids and category ids instead. Classes that it lacks
            are left out.
    """
    rows = ResultRows(images, class_names, category_ids, dataset)
    return [row for found, image in zip(detections, images, strict=True) for row in rows.of(found, image)]


class ResultRows:
    """`coco_results` for one image at a time. Every name and id goes through `text` once, however many rows hold it."""

    def __init__(
        self,
        images: Sequence[Path],
        class_names: Sequence[str],
        category_ids: Sequence[Id] | None = None,
        dataset: Dataset | None = None,
        text: Callable[[Id], Any] = lambda value: value,
    ) -> None:
        image_ids, categories = _name_ids(images), dict(enumerate(category_ids or range(len(class_names))))
        if dataset is not None:
            positions = match_files([image.as_posix() for image in images], dataset.records)
            if strangers := [image for image in images if image.as_posix() not in positions]:
                raise FastdetError(f"the data set has no id for these images: {listing(strangers, 5)}. {_ELSEWHERE}")
            image_ids, own = [dataset.records[positions[image.as_posix()]].id for image in images], dataset.category_ids
            labels = enumerate(match_classes(class_names, dataset))
            categories = {old: own[new] for old, new in labels if new != LEFT_OUT}
        self._image_ids, self._text = dict(zip(images, image_ids, strict=True)), text
        self._categories = {label: text(category) for label, category in categories.items()}
        self._names = list(map(text, class_names))

    def of(self, found: ImageDetections, image: Path) -> list[dict[str, Any]]:
        boxes = torch.as_tensor(found["boxes"]).double().numpy(force=True).reshape(-1, 4).copy()
        scores, labels = found["scores"], found["labels"]
        boxes[:, 2:] -= boxes[:, :2]
        image_id, file_name = self._text(self._image_ids[image]), self._text(image.as_posix())
        return [
            {
                "image_id": image_id,
                "category_id": self._categories[label],
                "bbox": box,
                "score": score,
                "file_name": file_name,
                "category_name": self._names[label],
            }
            for box, score, label in zip(boxes.round(3).tolist(), scores.tolist(), labels.tolist(), strict=True)
            if label in self._categories
        ]

    def of_frame(self, found: ImageDetections, clip: Path, frame: int, time: float | None) -> list[dict[str, Any]]:
        own = {"image_id": self._text(f"{self._image_ids[clip]}#{frame}"), "frame": frame, "time": time}
        return [row | own for row in self.of(found, clip)]


def read_results(file: str | Path, dataset: Dataset) -> list[dict[str, Tensor]]:
    """Reads COCO-style results, ready for `evaluate`.

    A row's `file_name` and `category_name` take precedence over its ids. Names that the set lacks are skipped, since a
    model may have seen more images and know more classes, but an unknown id means that the file is for another set, and
    raises.

    Args:
        file: A JSON list with an `image_id`, `category_id`, `bbox` and `score` for each detection.
        dataset: The data set that the results are for.

    Returns:
        A dict for each of its images: float64 `boxes [N, 4]` as `(x1, y1, x2, y2)` and `scores [N]`, and int64
        `labels [N]`.
    """
    rows = read_json(Path(file))
    if not isinstance(rows, list):
        raise FastdetError(f"{file}: results must be a JSON list of image_id, category_id, bbox and score")
    with reading(file):
        resolver = _Resolver(rows, dataset)

    def parse(row: Any) -> tuple[float, ...]:
        image, label, box = resolver.image(row), resolver.label(row), parse_xywh(row["bbox"])
        if box[2] < box[0] or box[3] < box[1]:
            raise ValueError(f"bbox {row['bbox']} has a negative width or height")
        return (image, *box, parse_number(row["score"]), label) if LEFT_OUT not in (image, label) else (LEFT_OUT,) * 7

    table = np.array(each(f"{file}, detection number", rows, parse), np.float64).reshape(-1, 7)
    table = table[np.argsort(table[:, 0], kind="stable")]
    parts = map(torch.from_numpy, np.split(table, np.searchsorted(table[:, 0], np.arange(len(dataset))))[1:])
    return [{"boxes": part[:, 1:5], "scores": part[:, 5], "labels": part[:, 6].long()} for part in parts]


class _Resolver:
    """Finds a row's image and class in a data set."""

    def __init__(self, rows: list[Any], dataset: Dataset) -> None:
        files = list(dict.fromkeys(row["file_name"] for row in rows if row.get("file_name")))
        self.files = match_files(files, dataset.records)
        if files and not self.files:
            raise ValueError(f"none of its images is in the data set: {listing(files, 3)}. {_ELSEWHERE}")
        names = list(dict.fromkeys(row["category_name"] for row in rows if row.get("category_name")))
        self.names = dict(zip(names, match_classes(list(map(parse_name, names)), dataset), strict=True))
        self.images = _image_keys(dataset)
        self.labels = {id_key(key): label for label, key in enumerate(dataset.category_ids)}
        self.labels |= {id_key(category.id): category.label for category in dataset.categories}

    def image(self, row: dict[str, Any]) -> int:
        if row.get("frame") and str(row.get("image_id")).endswith(f"#{row['frame']}"):
            return LEFT_OUT  # a data set's image is its file's first frame
        if row.get("file_name"):
            return self.files.get(row["file_name"], LEFT_OUT)
        if (key := id_key(row["image_id"])) not in self.images:
            raise ValueError(f"image_id {key} is not in the data set; are these results for another split?")
        return self.images[key]

    def label(self, row: dict[str, Any]) -> int:
        if row.get("category_name"):
            return self.names[row["category_name"]]
        if (key := id_key(row["category_id"])) not in self.labels:
            raise ValueError(f"category_id {key} is not among the data set's: {listing(list(self.labels))}")
        return self.labels[key]


def _name_ids(images: Sequence[Path]) -> list[Id]:
    ids = [int(image.stem) if image.stem.isdecimal() else image.stem for image in images]
    uses = Counter(ids)
    return [key if uses[key] == 1 else image.as_posix() for key, image in zip(ids, images, strict=True)]


def _image_keys(dataset: Dataset) -> dict[str, int]:
    """Each image's position by its id, and by what other tools make of its name where that is not ambiguous."""
    records = [*enumerate(dataset.records), *((LEFT_OUT, record) for record in dataset.undrawn)]
    aliases = defaultdict(set)
    for position, record in records:
        stem, digits = record.image.stem, record.image.stem.replace("_", "")
        aliases[record.image.name].add(position)
        if isinstance(record.id, str) or not stem.isdecimal():  # a set's own numbers are never mixed with others
            aliases[stem].add(position)
        if isinstance(record.id, str) and digits.isdecimal():
            aliases[str(int(digits))].add(position)
    unique = {alias: positions.pop() for alias, positions in aliases.items() if len(positions) == 1}
    return unique | {id_key(record.id): position for position, record in records}
