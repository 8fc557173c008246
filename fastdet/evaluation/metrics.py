"""Scoring detections against a data set."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from fastdet.data.adapting import as_dataset, names_of
from fastdet.data.classes import match_classes
from fastdet.data.dataset import Dataset
from fastdet.errors import FastdetError
from fastdet.evaluation.coco import COCO_CAP, coco_aps, detection_cap
from fastdet.evaluation.pairs import Found, ImageDetections, Truth, by_class
from fastdet.evaluation.voc import Curve, voc_curve
from fastdet.inference.batching import predict_each


@dataclass(frozen=True, kw_only=True)
class _CocoScores:
    ap: float | None = None
    ap50: float | None = None
    ap75: float | None = None
    ap_small: float | None = None
    ap_medium: float | None = None
    ap_large: float | None = None


@dataclass(frozen=True)
class ClassScores(_CocoScores):
    """One class's scores, as fractions. They are None if it has no object to find.

    `ap`, `ap50`, `ap75`, `ap_small`, `ap_medium` and `ap_large` are COCO's figures, as in `Evaluation`.

    Attributes:
        name: The class's name in the data set.
        objects: The number of ground-truth objects, not counting difficult ones and crowds.
        detections: The number of detections of the class.
        voc07_ap: VOC's 11-point average precision.
        voc12_ap: VOC's all-point average precision.
        curve: The precision-recall curve from which the two VOC figures come.
    """

    name: str
    objects: int
    detections: int
    voc07_ap: float | None = None
    voc12_ap: float | None = None
    curve: Curve | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Evaluation(_CocoScores):
    """Means over the classes that have objects, as fractions. A figure that was not asked for is None.

    Attributes:
        ap: COCO's average precision, over IoU 0.5 to 0.95.
        ap50: The same at IoU 0.5.
        ap75: The same at IoU 0.75.
        ap_small: `ap` of objects up to 32² pixels.
        ap_medium: `ap` of objects from 32² to 96² pixels.
        ap_large: `ap` of objects from 96² pixels.
        voc07_map: VOC's 11-point average precision.
        voc12_map: VOC's all-point average precision.
        iou: The IoU threshold of the two VOC figures.
        images: The number of images that were scored.
        max_detections: The maximum number of detections per class and image that COCO's figures count.
        unknown_classes: Classes with objects that the model has no name for. They score 0.
        classes: Each class's scores, by label.
    """

    voc07_map: float
    voc12_map: float
    iou: float
    images: int
    max_detections: int
    unknown_classes: list[str]
    classes: list[ClassScores] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON."""
        classes = [{"name": row.name} | {k: v for k, v in vars(row).items() if k != "curve"} for row in self.classes]
        return vars(self) | {"classes": classes}


@runtime_checkable
class Predictor(Protocol):
    """A detector, optimised or not."""

    class_names: list[str]

    def predict(self, images: Sequence[Tensor], /) -> list[dict[str, Tensor]]: ...


def evaluate(
    dataset: Dataset | torch.utils.data.Dataset[Any],
    detections: Sequence[ImageDetections] | Predictor,
    iou: float = 0.5,
    *,
    class_names: Sequence[str] | None = None,
    by_size: bool = False,
    coco: bool = True,
) -> Evaluation:
    """COCO's and the VOC devkit's average precisions.

    Args:
        dataset: A fastdet `Dataset`, or any data set that `fastdet.data.as_dataset` accepts. Scoring given detections
            against a fastdet `Dataset` reads no images.
        detections: A dict of `boxes [N, 4]`, `scores [N]` and `labels [N]` for each image, in the data set's order. It
            may also be a detector, which is then run on the images, and supplies `class_names`.
        iou: The IoU threshold of the VOC figures. COCO's figures have their own thresholds.
        class_names: The model's classes, which are matched to the set's by name. By default the labels are the set's.
            A set that does not name its classes takes these.
        by_size: Also scores small, medium and large objects.
        coco: False leaves out COCO's figures.
    """
    if not 0 < iou <= 1:
        raise FastdetError(f"the IoU threshold must be above 0 and at most 1, not {iou}")
    if isinstance(detections, Predictor) and class_names is None:
        class_names = detections.class_names
    dataset = as_dataset(dataset, None if names_of(dataset) else class_names)
    if not any((~(record.difficult | record.iscrowd)).any() for record in dataset.records):
        raise FastdetError("the data set has no objects to score against")
    labels = range(len(dataset.class_names)) if class_names is None else match_classes(class_names, dataset)
    if isinstance(detections, Predictor):
        detections = _detect(detections, dataset)
    pairs = list(zip(dataset.class_names, by_class(dataset, detections, labels), strict=True))
    cap = detection_cap(max(_most(record.labels) for record in dataset.records))
    if cap > COCO_CAP:  # any limit would then cost a dense image recall that its parts, scored apart, would keep
        cap = max(cap, *(_most(found.image) for _, (_, found) in pairs))
    classes = [_score_class(name, truth, found, iou, cap if coco else 0, by_size) for name, (truth, found) in pairs]
    known = set(labels)
    return Evaluation(
        voc07_map=fmean(row.curve.eleven_point for row in classes if row.curve),
        voc12_map=fmean(row.curve.all_point for row in classes if row.curve),
        iou=iou,
        images=len(dataset),
        max_detections=cap,
        unknown_classes=[row.name for label, row in enumerate(classes) if row.objects and label not in known],
        classes=classes,
        **{score.name: _mean([getattr(row, score.name) for row in classes]) for score in fields(_CocoScores)},
    )


def _detect(model: Any, dataset: Dataset) -> list[dict[str, Tensor]]:
    dataset = replace(dataset, pixel_range=model.config.pixel_range)
    return [found for _, found in predict_each(model.predict, map(dataset.image, range(len(dataset))))]


def _most(numbers: np.ndarray) -> int:
    return int(np.bincount(numbers).max(initial=0))


def _score_class(name: str, truth: Truth, found: Found, iou: float, cap: int, by_size: bool) -> ClassScores:
    objects = int((~(truth.difficult | truth.iscrowd)).sum())
    if not objects:
        return ClassScores(name, 0, len(found.scores))
    curve, aps = voc_curve(truth, found, iou), coco_aps(truth, found, by_size, cap) if cap else {}
    return ClassScores(name, objects, len(found.scores), curve.eleven_point, curve.all_point, curve, **aps)


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
