"""torchvision's pairwise overlaps, IoU losses and focal loss."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.ops.reference.box_iou_rotated import is_rotated
from fastdet.patching.coverage import (
    FLOATS,
    FULL,
    HALF,
    INTEGERS,
    Uncovered,
    require,
    require_eager,
    require_number,
    require_row_major,
    require_tensor,
    same_under_autocast,
)
from fastdet.patching.rotated import as_clipped
from fastdet.patching.routes import Route

# The original losses add `eps` to each denominator, where ours use it as a floor. With an `eps` of at most 1e-7 and
# sides of at least 1/32, the two differ by at most 1e-4.
_MAX_EPS, _MIN_SIDE = 1e-7, 1 / 32


def _covers_overlap(boxes1: Any, boxes2: Any, fmt: Any = "xyxy", eps: Any = 0) -> None:
    if is_rotated(fmt):
        return _covers_rotated(boxes1, boxes2, 8 if fmt == "xyxyxyxy" else 5)
    require(fmt in ("xyxy", "xywh", "cxcywh"), "fmt is unknown")
    require_tensor("boxes1", boxes1, (..., None, 4), FULL)
    require_tensor("boxes2", boxes2, (*boxes1.shape[:-2], None, 4), (boxes1.dtype,))
    require_row_major("boxes1", boxes1)
    require_row_major("boxes2", boxes2)
    require_number("eps", eps, 0, _MAX_EPS)


def _covers_rotated(boxes1: Any, boxes2: Any, columns: int) -> None:
    require(_takes_rotated_boxes(), "this release has no rotated formats")
    require_tensor("boxes1", boxes1, (None, columns), FULL)
    require_tensor("boxes2", boxes2, (None, columns), (boxes1.dtype,))
    require(
        not (torch.is_grad_enabled() and (boxes1.requires_grad or boxes2.requires_grad)),
        "rotated boxes need a gradient",
    )


@torch.compiler.assume_constant_result
def _takes_rotated_boxes() -> bool:
    return "box_iou_rotated" in _BOX_IOU.original_code().co_names


def _box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    if not is_rotated(fmt):
        return ops.box_iou(boxes1, boxes2, fmt)
    convert = sys.modules["torchvision.ops.boxes"].box_convert
    lists = [as_clipped(convert(boxes, fmt, "cxcywhr"), -math.pi / 180) for boxes in (boxes1, boxes2)]
    return ops.box_iou_rotated(*lists).float()


def _require_reduction(reduction: Any, **tensors: Tensor) -> None:
    require(reduction in ("none", "mean", "sum"), "reduction is unknown")
    for name, tensor in tensors.items():
        require(tensor.numel() > 0, f"{name} is empty")
        if reduction == "none":
            require_row_major(name, tensor)


def _covers_box_loss(boxes1: Any, boxes2: Any, reduction: Any, eps: Any) -> None:
    require_eager()
    require_tensor("boxes1", boxes1, (..., None, 4), (*FLOATS, *INTEGERS))
    dtypes = (torch.float64,) if boxes1.dtype == torch.float64 else (torch.float32, *HALF, *INTEGERS)
    require_tensor("boxes2", boxes2, boxes1.shape, dtypes)
    _require_reduction(reduction, boxes1=boxes1, boxes2=boxes2)
    require_number("eps", eps, 0, _MAX_EPS)


def _box_loss(op: Callable[..., Tensor], boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Any:
    first, second = boxes1.detach(), boxes2.detach()
    upright = torch.gt if op is ops.complete_box_iou_loss else torch.ge  # CIoU divides a box's width by its height
    if not (upright(first[..., 2:], first[..., :2]) & (second[..., 2:].float() - second[..., :2] >= _MIN_SIDE)).all():
        return Uncovered("a box is degenerate or NaN, or one of boxes2 is so small that eps would show")
    return op(boxes1, boxes2, reduction, eps)


def _covers_focal_loss(inputs: Any, targets: Any, alpha: Any, gamma: Any, reduction: Any) -> None:
    require_tensor("inputs", inputs, None, FLOATS)
    require_tensor("targets", targets, inputs.shape, same_under_autocast(inputs))
    require(not targets.requires_grad, "targets needs a gradient")
    _require_reduction(reduction, inputs=inputs, targets=targets)
    require_number("alpha", alpha, -1, 1)
    require(alpha >= 0 or alpha == -1, "alpha is out of range")
    require_number("gamma", gamma, 0)


def _overlap(name: str, *helpers: str, run: Callable[..., Tensor] | None = None) -> Route:
    called = [f"torchvision.ops.boxes:{each}" for each in ("_box_inter_union", "box_area", "_upcast", *helpers)]
    return Route(f"torchvision.ops:{name}", _covers_overlap, run or getattr(ops, name), called)


def _loss(name: str, *helpers: str) -> Route:
    run = functools.partial(_box_loss, getattr(ops, name))
    return Route(f"torchvision.ops:{name}", _covers_box_loss, run, [f"torchvision.ops.{each}" for each in helpers])


_BOX_IOU = _overlap("box_iou", run=_box_iou)
ROUTES = [
    _BOX_IOU,
    _overlap("generalized_box_iou"),
    _overlap("distance_box_iou", "_box_diou_iou", "box_iou"),
    _overlap("complete_box_iou", "_box_diou_iou", "box_iou"),
    _loss("generalized_box_iou_loss", "giou_loss:_upcast_non_float", "giou_loss:_loss_inter_union"),
    _loss(
        "distance_box_iou_loss",
        "diou_loss:_upcast_non_float",
        "diou_loss:_diou_iou_loss",
        "diou_loss:_loss_inter_union",
    ),
    _loss(
        "complete_box_iou_loss",
        "ciou_loss:_upcast_non_float",
        "ciou_loss:_diou_iou_loss",
        "diou_loss:_loss_inter_union",
    ),
    Route("torchvision.ops:sigmoid_focal_loss", _covers_focal_loss, ops.sigmoid_focal_loss),
]
