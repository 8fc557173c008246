"""The matchers of DETR, Deformable DETR and RT-DETR, and the pairwise GIoU of all matchers and losses."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    FULL,
    Uncovered,
    require,
    require_eager,
    require_number,
    require_row_major,
    require_tensor,
    same_under_autocast,
)
from fastdet.patching.routes import Route

Focal = tuple[float, float] | None

_LOSSES = "transformers.loss.loss_for_object_detection"
_GIOU_HELPERS = [f"{_LOSSES}:{name}" for name in ("box_iou", "box_area", "_upcast")]


def _covers_giou(boxes1: Any, boxes2: Any) -> None:
    require_eager()
    require_tensor("boxes2", boxes2, (None, 4), FULL)
    require_tensor("boxes1", boxes1, (None, 4), same_under_autocast(boxes2))
    require_row_major("boxes1", boxes1)
    require_row_major("boxes2", boxes2)


def _generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Any:
    """The original raises for inverted or NaN boxes, which is how a run learns that it has diverged."""
    if not ((boxes1[:, 2:] >= boxes1[:, :2]).all() & (boxes2[:, 2:] > boxes2[:, :2]).all()):
        return Uncovered("a box is inverted or NaN, or one of boxes2 has no area")
    return ops.generalized_box_iou(boxes1, boxes2)


def _covers_matcher(self: Any, outputs: Any, targets: Any, focal: Focal) -> None:
    require_eager()
    require(isinstance(outputs, Mapping) and isinstance(targets, list | tuple), "outputs or targets has another type")
    logits, boxes = outputs.get("logits"), outputs.get("pred_boxes")
    require_tensor("logits", logits, (len(targets), None, None), FLOATS)
    require_tensor("pred_boxes", boxes, (*logits.shape[:2], 4), same_under_autocast(logits))
    require(logits.numel() > 0, "there are no images, queries or classes")
    require(torch.float32 in same_under_autocast(boxes) or boxes.dtype in FULL, "the outputs are in half precision")
    for target in targets:
        require(isinstance(target, Mapping), "a target is not a mapping")
        dtype = torch.promote_types(boxes.dtype, torch.float32)
        require_tensor("a target's boxes", target.get("boxes"), (None, 4), (dtype,))
        require_tensor("a target's class_labels", target.get("class_labels"), (len(target["boxes"]),), (torch.int64,))
    for value in (self.bbox_cost, self.class_cost, self.giou_cost, *(focal or ())):
        require_number("one of the matcher's weights", value, -1e38)


def _match(module: Any, self: Any, outputs: Any, targets: Sequence[Any], focal: Focal) -> Any:
    """Costs each image's queries against its own boxes, where the original costs them against the whole batch's.

    Releases differ in what they do with a cost that is not finite, so the original gets such a call.
    """
    logits, boxes = outputs["logits"], outputs["pred_boxes"]
    truth = pad_sequence([target["boxes"] for target in targets], batch_first=True, padding_value=1)
    labels = pad_sequence([target["class_labels"] for target in targets], batch_first=True)
    known = labels.clamp(0, logits.shape[2] - 1)
    first, second = module.center_to_corners_format(boxes), module.center_to_corners_format(truth)
    cost = (
        self.bbox_cost * torch.cdist(boxes, truth, p=1)
        + self.class_cost * _class_cost(logits, known[:, None].expand(-1, logits.shape[1], -1), focal)
        - self.giou_cost * ops.generalized_box_iou(first, second)
    )
    valid = (first[..., 2:] >= first[..., :2]).all() & (second[..., 2:] > second[..., :2]).all()
    valid = valid & (known == labels).all() & cost.isfinite().all()
    if not valid:
        return Uncovered("a box, a label or a cost is not valid")
    images = zip(cost.cpu(), targets, strict=True)
    solved = [module.linear_sum_assignment(own[:, : len(target["boxes"])]) for own, target in images]
    return [tuple(torch.as_tensor(each, dtype=torch.int64) for each in pair) for pair in solved]


def _class_cost(logits: Tensor, labels: Tensor, focal: Focal) -> Tensor:
    """Minus the label's probability, or what the focal loss gains if the query is given it."""
    if focal is None:
        return -logits.softmax(2).gather(2, labels)
    (alpha, gamma), p = focal, logits.gather(2, labels).sigmoid()
    return (1 - alpha) * p**gamma * (1 - p + 1e-8).log() - alpha * (1 - p) ** gamma * (p + 1e-8).log()


def _matcher(module: str, name: str, focal: Callable[[Any], Focal]) -> Route:
    return Route(
        f"{module}:{name}.forward",
        lambda self, outputs, targets: _covers_matcher(self, outputs, targets, focal(self)),
        lambda self, outputs, targets: _match(sys.modules[module], self, outputs, targets, focal(self)),
        [":generalized_box_iou", *_GIOU_HELPERS],
    )


ROUTES = [
    Route(f"{_LOSSES}:generalized_box_iou", _covers_giou, _generalized_box_iou, _GIOU_HELPERS),
    _matcher(_LOSSES, "HungarianMatcher", lambda self: None),
    _matcher("transformers.loss.loss_deformable_detr", "DeformableDetrHungarianMatcher", lambda self: (0.25, 2.0)),
    _matcher(
        "transformers.loss.loss_rt_detr",
        "RTDetrHungarianMatcher",
        lambda self: (self.alpha, self.gamma) if self.use_focal_loss else None,
    ),
]
