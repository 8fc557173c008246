"""Measures a training set for the recipes."""

import math

import torch

from fastdet.data import Dataset
from fastdet.models import Survey

_MEASURED_IMAGES = 2000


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
