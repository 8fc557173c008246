"""Measures a training set for the recipes, the forecast and the checkpoint."""

import math

import torch

from fastdet.data import Dataset
from fastdet.inference.windows import grid, level_sides
from fastdet.models import DetectorConfig, Survey

_MEASURED_IMAGES, _SIZED_IMAGES = 2000, 200


def survey_of(dataset: Dataset) -> Survey:
    records = [record for record in dataset.records if len(record.labels)]
    rows = []
    for record in records[:: math.ceil(len(records) / _MEASURED_IMAGES)]:
        size = record.size
        target = record.target(size)
        boxes, labels = target["boxes"][~target["iscrowd"]], target["labels"][~target["iscrowd"]]
        rows.append((torch.tensor(size).expand(len(boxes), 2), (boxes[:, 2:] - boxes[:, :2]).flip(1), labels))
    boxes_per_image = sum(len(record.labels) for record in records) / len(dataset)
    return Survey(len(dataset), boxes_per_image, *(torch.cat(column) for column in zip(*rows, strict=True)))


def some_sizes(dataset: Dataset) -> list[tuple[int, int]]:
    return [record.size for record in dataset.records[:: math.ceil(len(dataset) / _SIZED_IMAGES)]]


def large_size(dataset: Dataset) -> tuple[int, int]:
    """The `(height, width)` that nine in ten images do not exceed in area."""
    sizes = sorted(some_sizes(dataset), key=math.prod)
    return sizes[len(sizes) * 9 // 10]


def passes_for(config: DetectorConfig, size: tuple[int, int]) -> int:
    """How many inputs the network runs on to detect in an image of `size`."""
    if not config.tile:
        return 1
    return sum(len(grid(*size, side, config.tile_overlap)) for side in level_sides(*size, config.tile))
