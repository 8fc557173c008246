"""The two recipes: each model's schedule from its paper, and a short one that adapts to a small data set."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastdet import models
from fastdet.data import Dataset
from fastdet.evaluation.coco import COCO_CAP, detection_cap
from fastdet.models import DetectorConfig
from fastdet.models.cascade_rcnn import CascadeConfig
from fastdet.training.settings import Settings

# How many images a quick run sees. It aims at a number of boxes, so sets with few objects in an image train longer.
_SSD_BOXES_PER_CLASS, _CASCADE_BOXES_PER_CLASS = 9000, 6000
_FEWEST_IMAGES, _MOST_IMAGES = 600, 3000
_MOST_EPOCHS = 40
_EPOCHS_PER_VIEW = 3
# A quick cascade shrinks the images until the smallest tenth of the boxes is this large, or the short side this long.
_SMALL_BOX, _SHORT_SIDES = 18, (256, 512)
_MEASURED_IMAGES = 2000


def paper_settings(name: str, images: int) -> Settings:
    """The schedule of the model's paper, for a training set of `images`."""
    if name.startswith("ssd"):
        return Settings(120_000, 32, 1e-3, warmup_steps=500, drop_steps=(80_000, 100_000), augmentation="ssd")
    if name.startswith("afe"):
        warmup, *drops, steps = (math.ceil(epochs * images / 32) for epochs in (5, 150, 200, 250))
        sgd = Settings(steps, 32, 1e-3, warmup_steps=warmup, warmup_lr_factor=4.0, drop_steps=tuple(drops))
        return replace(sgd, augmentation="ssd")
    if name.startswith("rmfe"):
        steps, batch_size = (160_000, 16) if name.endswith("512") else (120_000, 32)
        drops = [80_000, 120_000, 140_000] if name.endswith("512") else [60_000, 80_000, 100_000]
        adamw = Settings(steps, batch_size, 3.5e-4, optimizer="adamw", warmup_steps=500, drop_steps=tuple(drops))
        return replace(adamw, augmentation="ssd")
    epoch, *drops, steps = (math.ceil(epochs * images / 2) for epochs in (1, 8, 11, 12))
    return Settings(steps, 2, 1.25e-3, weight_decay=1e-4, warmup_steps=min(500, epoch), drop_steps=tuple(drops))


def quick_settings(config: DetectorConfig, dataset: Dataset) -> Settings:
    """A few hundred small steps of AdamW."""
    boxes_per_image = sum(len(record.labels) for record in dataset.records) / len(dataset)
    cascade = isinstance(config, CascadeConfig)
    boxes = config.num_classes * (_CASCADE_BOXES_PER_CLASS if cascade else _SSD_BOXES_PER_CLASS)
    wanted = max(boxes / boxes_per_image, _FEWEST_IMAGES)
    pixels = (config.short_side / _SHORT_SIDES[0]) ** 2 if isinstance(config, CascadeConfig) else 1
    images = min(wanted, _MOST_EPOCHS * len(dataset), max(_MOST_IMAGES / pixels, _FEWEST_IMAGES))
    batch_size = 2 if cascade else 4
    steps = math.ceil(images / batch_size)
    return Settings(
        steps,
        batch_size,
        lr=3e-4 if cascade else 1e-3,
        optimizer="adamw",
        backbone_lr_factor=0.4 if cascade else 0.2,
        weight_decay=0.05,
        clip_norm=5.0,
        schedule="cosine",
        warmup_steps=steps // 12,
        augmentation="light",
        validations=2,
        val_images=100,
    )


def quick_views(settings: Settings, images: int) -> int:
    """Enough views that each is seen about three times, and so is worth caching."""
    return math.ceil(max(2, settings.steps * settings.batch_size // (images * _EPOCHS_PER_VIEW)))


def quick_options(config: DetectorConfig) -> dict[str, Any]:
    """Model options that make a step cheap."""
    if isinstance(config, CascadeConfig):
        samples = {"train_proposals": 300, "test_proposals": 300, "roi_samples": 96, "border_anchors": True}
        return {"frozen_stages": 2, **samples}
    return {"frozen_stages": 4}


def fit_detections(config: DetectorConfig, dataset: Dataset) -> dict[str, Any]:
    """Room for every object of the densest image, at each place where a detector limits its boxes."""
    cap = detection_cap(max(len(record.labels) for record in dataset.records))
    needs = {"max_detections": cap, "top_k": 2 * cap, "train_proposals": 2 * cap, "test_proposals": 2 * cap}
    return {
        name: max(need, vars(config)[name]) for name, need in needs.items() if name in vars(config) and cap > COCO_CAP
    }


def fit_image_size(config: DetectorConfig, dataset: Dataset) -> dict[str, Any]:
    """For a cascade, the smallest size at which the small objects are still easy to see."""
    if not isinstance(config, CascadeConfig):
        return {}
    image_sizes, box_sizes, labels = _measure(dataset)
    shares = box_sizes.prod(1).sqrt() / image_sizes.amin(1)
    order = shares.argsort()
    weights = (1 / labels.bincount()[labels])[order].cumsum(0)  # every class counts the same, as in mAP
    small = float(shares[order[torch.searchsorted(weights, weights[-1] / 10)]])
    useful = min(_SMALL_BOX / small, float(image_sizes.amin(1).median()))
    short_side = 32 * round(min(max(useful, _SHORT_SIDES[0]), _SHORT_SIDES[1]) / 32)
    return {"short_side": short_side, "long_side": 32 * round(short_side * 5 / 3 / 32)}


def fit_priors(name: str, config: DetectorConfig, dataset: Dataset) -> dict[str, Any]:
    """Prior sizes for the boxes as the model sees them."""
    with torch.device("meta"):
        model = models.create(name, **vars(config))
    image_sizes, box_sizes, labels = _measure(dataset)
    resized = torch.tensor([model.input_size(*size) for size in image_sizes.tolist()])
    return model.fit_priors((box_sizes * resized / image_sizes).flip(1), labels)


def _measure(dataset: Dataset) -> tuple[Tensor, Tensor, Tensor]:
    """For each box of a sample: its image's `(height, width)`, its own, and its label."""
    records = [record for record in dataset.records if len(record.labels)]
    rows = []
    for record in records[:: math.ceil(len(records) / _MEASURED_IMAGES)]:
        size = record.size
        target = record.target(size)
        boxes, labels = target["boxes"][~target["iscrowd"]], target["labels"][~target["iscrowd"]]
        rows.append((torch.tensor(size).expand(len(boxes), 2), (boxes[:, 2:] - boxes[:, :2]).flip(1), labels))
    image_sizes, box_sizes, labels = (torch.cat(column) for column in zip(*rows, strict=True))
    return image_sizes, box_sizes, labels
