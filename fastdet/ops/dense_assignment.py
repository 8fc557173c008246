"""The assigners of anchor-free heads, which choose each point's ground-truth box by the prediction there."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import choice, constant, require_one_device
from fastdet.ops._library import define, has_kernels, library
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.dense_assignment import DynamicCost

_TRUTH = "Tensor gt_boxes, Tensor gt_labels, Tensor gt_counts"
_task_aligned = define(
    f"task_aligned_assign(Tensor scores, Tensor boxes, Tensor points, {_TRUTH}, int top_k, float alpha, float beta, "
    "float min_size, int? keep) -> (Tensor matches, Tensor quality)"
)
_dynamic_k = define(
    f"dynamic_k_assign(Tensor scores, Tensor boxes, Tensor points, Tensor strides, {_TRUTH}, "
    "int cost, int top_k, float radius, float iou_weight, float class_weight) -> (Tensor matches, Tensor quality)"
)
# Their float results have no gradient.
library.impl("task_aligned_assign", torch.library.fallthrough_kernel, "Autograd")
library.impl("dynamic_k_assign", torch.library.fallthrough_kernel, "Autograd")


def task_aligned_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_counts: Tensor,
    *,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float = 0.0,
    keep: int | None = None,
) -> tuple[Tensor, Tensor]:
    """YOLO's assigner: gives each ground-truth box the points inside it with the highest `score^alpha × CIoU^beta`.

    Args:
        scores: `[B, P, C]` probabilities, float, with any strides.
        boxes: `[B, P, 4]` predictions as `(x1, y1, x2, y2)`, float.
        points: `[P, 2]` as `(x, y)`, float.
        gt_boxes: `[B, G, 4]`, float. Rows past an image's count are padding.
        gt_labels: `[B, G]` integers from 0 to `C - 1`.
        gt_counts: `[B]` integers from 0 to `G`.
        top_k: The number of candidate points for each box, from 1 to 32.
        alpha: The score's exponent.
        beta: The overlap's exponent.
        min_size: A box with a smaller width or height selects its points as if that side had this length.
        keep: The maximum number of points that a box keeps after each point that several boxes chose has gone to one of
            them, from 1 to 32. By default all.

    Returns:
        `matches [B, P]` int64, a row of `gt_boxes` or `BACKGROUND` (-1), and `quality [B, P]`, the target for the score
        of that box's class, which is 0 for the background. It is fp32, or fp64 if either set of boxes is.
    """
    if not has_kernels(scores):
        options: dict[str, Any] = {"top_k": top_k, "alpha": alpha, "beta": beta, "min_size": min_size, "keep": keep}
        return reference.task_aligned_assign(scores, boxes, points, gt_boxes, gt_labels, gt_counts, **options)
    floats = constant(scores), constant(boxes), constant(points), constant(gt_boxes)
    return _task_aligned(*floats, gt_labels, gt_counts, top_k, alpha, beta, min_size, keep)


def dynamic_k_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    strides: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_counts: Tensor,
    *,
    cost: DynamicCost = "yolox",
    top_k: int = 10,
    radius: float = 2.5,
    iou_weight: float = 3.0,
    class_weight: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """SimOTA: gives each ground-truth box its k lowest-cost points, where k is the sum of its `top_k` highest IoUs.

    Args:
        scores: `[B, P, C]`, float, with any strides: probabilities for `"yolox"`, and logits for `"rtmdet"`.
        boxes: `[B, P, 4]` predictions as `(x1, y1, x2, y2)`, float.
        points: `[P, 2]` as `(x, y)`, float.
        strides: `[P]`, float or integer: the stride of each point's level.
        gt_boxes: `[B, G, 4]`, float. Rows past an image's count are padding.
        gt_labels: `[B, G]` integers from 0 to `C - 1`.
        gt_counts: `[B]` integers from 0 to `G`.
        cost: `"yolox"` or `"rtmdet"`.
        top_k: The number of IoUs that are summed to give k, from 1 to 32. RTMDet uses 13.
        radius: The radius of a box's centre region, in strides. RTMDet uses 3.
        iou_weight: The weight of `-log IoU` in the cost.
        class_weight: The weight of the class cost.

    Returns:
        `matches [B, P]` int64, a row of `gt_boxes` or `BACKGROUND` (-1), and `quality [B, P]`, the prediction's IoU
        with that box, which is 0 for the background. It is fp32, or fp64 if either set of boxes is.
    """
    number = choice("cost", cost, ("yolox", "rtmdet"))
    if not has_kernels(scores):
        options: dict[str, Any] = {"cost": cost, "top_k": top_k, "radius": radius}
        options |= {"iou_weight": iou_weight, "class_weight": class_weight}
        return reference.dynamic_k_assign(scores, boxes, points, strides, gt_boxes, gt_labels, gt_counts, **options)
    floats = constant(scores), constant(boxes), constant(points), constant(strides), constant(gt_boxes)
    return _dynamic_k(*floats, gt_labels, gt_counts, number, top_k, radius, iou_weight, class_weight)


def _fake(boxes: Tensor, gt_boxes: Tensor, **others: Tensor) -> tuple[Tensor, Tensor]:
    require_one_device(boxes=boxes, gt_boxes=gt_boxes, **others)
    shape = boxes.shape[:2]
    return boxes.new_empty(shape, dtype=torch.int64), boxes.new_empty(shape, dtype=box_precision(boxes, gt_boxes))


@torch.library.register_fake("fastdet::task_aligned_assign")
def _fake_task_aligned(*arguments: Any) -> tuple[Tensor, Tensor]:
    names = "scores", "boxes", "points", "gt_boxes", "gt_labels", "gt_counts"
    return _fake(**dict(zip(names, arguments, strict=False)))


@torch.library.register_fake("fastdet::dynamic_k_assign")
def _fake_dynamic_k(*arguments: Any) -> tuple[Tensor, Tensor]:
    names = "scores", "boxes", "points", "strides", "gt_boxes", "gt_labels", "gt_counts"
    return _fake(**dict(zip(names, arguments, strict=False)))
