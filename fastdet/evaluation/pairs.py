"""Truth and detections regrouped by class, which is how every metric here consumes them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.data.dataset import Dataset, Record
from fastdet.data.formats.visdrone import half_inside
from fastdet.errors import FastdetError

ImageDetections = Mapping[str, Tensor]
"""One image's `boxes [N, 4]` in its own pixels, `scores [N]` and `labels [N]`, as `predict` returns them."""


class Truth(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    difficult: np.ndarray
    iscrowd: np.ndarray
    area: np.ndarray
    region: np.ndarray  # no object, but a place in which nothing was annotated


class Found(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray


def by_class(
    dataset: Dataset, detections: Sequence[ImageDetections], labels: Sequence[int]
) -> Iterator[tuple[Truth, Found]]:
    """Each class's objects, and its detections, best first. `labels` maps the detections' labels to the set's."""
    if len(detections) != len(dataset):
        raise FastdetError(f"got detections for {len(detections)} images, but the data set has {len(dataset)}")
    # Equal scores rank by image id, as in pycocotools, so the order in which a file lists its images does not matter.
    order = sorted(range(len(dataset)), key=lambda i: (isinstance(dataset.records[i].id, str), dataset.records[i].id))
    records = [dataset.records[i] for i in order]
    arrays = [_arrays(detections[i], len(labels), dataset.records[i]) for i in order]
    truth = [np.concatenate([getattr(record, name) for record in records]) for name in ("labels", *Truth._fields[1:-1])]
    found = [np.concatenate(column) for column in zip(*arrays, strict=True)]
    found[0] = np.array(labels, np.int64)[found[0]]
    truth.insert(1, np.repeat(np.arange(len(order)), [len(record.labels) for record in records]))
    found.insert(1, np.repeat(np.arange(len(order)), [len(columns[0]) for columns in arrays]))
    ignored = [record.ignored for record in records]
    regions = np.repeat(np.arange(len(order)), list(map(len, ignored))), np.concatenate(ignored)
    count = len(dataset.class_names)
    for truth_rows, found_rows in zip(_rows(truth[0], count), _rows(found[0], count), strict=True):
        own = _with_regions([column[truth_rows] for column in truth[1:]], *regions)
        found_rows = found_rows[np.argsort(-found[3][found_rows], kind="stable")]
        yield own, Found(*(column[found_rows] for column in found[1:]))


def _with_regions(objects: list[np.ndarray], image: np.ndarray, boxes: np.ndarray) -> Truth:
    """A region in which nothing was annotated is a crowd of every class."""
    no, yes = np.zeros(len(image), bool), np.ones(len(image), bool)
    pairs = zip([*objects, np.zeros(len(objects[0]), bool)], (image, boxes, no, yes, yes, yes), strict=True)
    order = np.argsort(np.concatenate([objects[0], image]), kind="stable")
    return Truth(*(np.concatenate(pair)[order] for pair in pairs))


def _rows(labels: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(count)))[1:]


def _arrays(detections: ImageDetections, class_count: int, record: Record) -> tuple[np.ndarray, ...]:
    image = record.id
    labels, boxes, scores = (
        torch.as_tensor(detections[name]).double().numpy(force=True) for name in ("labels", "boxes", "scores")
    )
    boxes = boxes if boxes.size else np.empty((0, 4))
    if labels.ndim != 1 or scores.shape != labels.shape or boxes.shape != (len(labels), 4):
        raise FastdetError(f"image {image}: detections need boxes [N, 4], scores [N] and labels [N]")
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise FastdetError(f"image {image}: a detection's box or score is not finite")
    if not ((labels >= 0) & (labels < class_count)).all():
        raise FastdetError(f"image {image}: a detection's label is outside 0 to {class_count - 1}")
    kept = ~half_inside(boxes, record.excluded) if len(record.excluded) else slice(None)
    return labels[kept].astype(np.int64), boxes[kept], scores[kept]
