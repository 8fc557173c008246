"""The matchers of DETR, Deformable DETR and RT-DETR, and the pairwise GIoU of all matchers and losses."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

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
from fastdet.patching.padding import Padding
from fastdet.patching.routes import Route

Focal = tuple[float, float] | None

DETR = "transformers.loss.loss_for_object_detection"
DEFORMABLE = "transformers.loss.loss_deformable_detr"
RT_DETR = "transformers.loss.loss_rt_detr"
MATCHERS = (
    (DETR, "HungarianMatcher"),
    (DEFORMABLE, "DeformableDetrHungarianMatcher"),
    (RT_DETR, "RTDetrHungarianMatcher"),
)
INVALID = "a box, a label or a cost is not valid"
GIOU_HELPERS = [f"{DETR}:{name}" for name in ("box_iou", "box_area", "_upcast")]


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


class Truth:
    """A batch's `boxes [B, G, 4]` as `(cx, cy, w, h)`, and `labels [B, G]`."""

    def __init__(self, targets: Sequence[Any]) -> None:
        self.padding = Padding([len(target["boxes"]) for target in targets], targets[0]["boxes"].device)
        self.boxes = self.padding([target["boxes"] for target in targets])
        self.labels = self.padding([target["class_labels"] for target in targets])


def _focal(matcher: Any) -> Focal:
    """The α and γ of a matcher whose class cost is the focal loss."""
    modules = {kind.__module__ for kind in type(matcher).__mro__}
    if RT_DETR in modules:
        return (matcher.alpha, matcher.gamma) if matcher.use_focal_loss else None
    return (0.25, 2.0) if DEFORMABLE in modules else None


def require_predictions(outputs: Any, images: int) -> None:
    require(isinstance(outputs, Mapping), "outputs is not a mapping")
    logits, boxes = outputs.get("logits"), outputs.get("pred_boxes")
    require_tensor("logits", logits, (images, None, None), FLOATS)
    require_tensor("pred_boxes", boxes, (*logits.shape[:2], 4), same_under_autocast(logits))
    require(logits.numel() > 0, "there are no images, queries or classes")
    require(torch.float32 in same_under_autocast(boxes) or boxes.dtype in FULL, "the outputs are in half precision")


def covers_matcher(self: Any, outputs: Any, targets: Any) -> None:
    require_eager()
    require(isinstance(targets, list | tuple), "targets is not a list")
    require_predictions(outputs, len(targets))
    dtype = torch.promote_types(outputs["pred_boxes"].dtype, torch.float32)
    for target in targets:
        require(isinstance(target, Mapping), "a target is not a mapping")
        require_tensor("a target's boxes", target.get("boxes"), (None, 4), (dtype,))
        require_tensor("a target's class_labels", target.get("class_labels"), (len(target["boxes"]),), (torch.int64,))
    for value in (self.bbox_cost, self.class_cost, self.giou_cost, *(_focal(self) or ())):
        require_number("one of the matcher's weights", value, -1e38)


def solve(matcher: Any, logits: Tensor, boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """Each box's query `[L, B, G]` for L layers' predictions, and whether every box, label and cost was valid.

    It costs each image's queries against its own boxes, where the original costs them against the whole batch's.
    Releases differ in what they do with a cost that is not finite, so the original must get such a call.
    """
    known = truth.labels.clamp(0, logits.shape[3] - 1)
    first, second = map(sys.modules[DETR].center_to_corners_format, (boxes, truth.boxes))
    cost = (
        matcher.bbox_cost * (boxes[..., None, :] - truth.boxes[:, None]).abs_().sum(-1)
        + matcher.class_cost * _class_cost(logits, known[:, None].expand(*logits.shape[:3], -1), _focal(matcher))
        - matcher.giou_cost * ops.generalized_box_iou(first, second)
    )
    valid = (first[..., 2:] >= first[..., :2]).all() & (second[..., 2:] > second[..., :2]).all()
    valid = valid & (known == truth.labels).all() & cost.isfinite().all()
    queries = ops.linear_assignment(cost.flatten(0, 1), truth.padding.counts.repeat(len(logits)))
    return queries.unflatten(0, logits.shape[:2]), valid


def _match(self: Any, outputs: Any, targets: Sequence[Any]) -> Any:
    """As the original, it returns each image's queries in ascending order, and their boxes, on the CPU."""
    queries, valid = solve(self, outputs["logits"][None], outputs["pred_boxes"][None], Truth(targets))
    *found, is_valid = torch.cat([queries.flatten(), valid[None]]).tolist()
    if not is_valid:
        return Uncovered(INVALID)
    size = queries.shape[2]
    images = (found[image * size : (image + 1) * size] for image in range(len(targets)))
    pairs = [sorted((query, box) for box, query in enumerate(own) if query >= 0) for own in images]
    return [tuple(torch.tensor([pair[i] for pair in own], dtype=torch.int64) for i in (0, 1)) for own in pairs]


def _class_cost(logits: Tensor, labels: Tensor, focal: Focal) -> Tensor:
    """Minus the label's probability, or what the focal loss gains if the query is given it."""
    if focal is None:
        return -logits.softmax(-1).gather(-1, labels)
    (alpha, gamma), p = focal, logits.gather(-1, labels).sigmoid()
    return (1 - alpha) * p**gamma * (1 - p + 1e-8).log() - alpha * (1 - p) ** gamma * (p + 1e-8).log()


ROUTES = [
    Route(f"{DETR}:generalized_box_iou", _covers_giou, _generalized_box_iou, GIOU_HELPERS),
    *(
        Route(f"{module}:{name}.forward", covers_matcher, _match, [":generalized_box_iou", *GIOU_HELPERS])
        for module, name in MATCHERS
    ),
]
