"""The overlaps of two lists of rotated boxes, differentiated by autograd, and torchvision's rotated formats."""

import math

import torch
from torch import Tensor

from fastdet.ops._arguments import choice
from fastdet.ops.reference.boxes import in_box_precision
from fastdet.ops.reference.losses import Reduction, reduced
from fastdet.ops.reference.rotated import EPS, KINDS, OverlapKind, overlap


def box_iou_rotated(
    boxes1: Tensor,
    boxes2: Tensor,
    *,
    kind: OverlapKind = "polygon",
    aligned: bool = False,
    eps: float = EPS,
    added_variance: float = 0.0,
) -> Tensor:
    """See `fastdet.ops.box_iou_rotated`."""
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    if not aligned:
        boxes1, boxes2 = boxes1[..., :, None, :], boxes2[..., None, :, :]
    return overlap(choice("kind", kind, KINDS), boxes1, boxes2, eps, added_variance)


def probiou_loss(
    boxes1: Tensor,
    boxes2: Tensor,
    reduction: Reduction = "none",
    eps: float = EPS,
    *,
    weight: Tensor | None = None,
    added_variance: float = 0.0,
) -> Tensor:
    """See `fastdet.ops.probiou_loss`."""
    if weight is not None:
        boxes1, boxes2 = (torch.where(weight[..., None] != 0, boxes, 0) for boxes in (boxes1, boxes2))
    overlaps = box_iou_rotated(boxes1, boxes2, kind="probiou", aligned=True, eps=eps, added_variance=added_variance)
    return overlap_loss(overlaps, reduction, weight)


def overlap_loss(overlaps: Tensor, reduction: str, weight: Tensor | None) -> Tensor:
    if weight is None:
        return reduced(1 - overlaps, reduction)
    if weight.dim() > overlaps.dim() or any(
        size not in (1, pairs) for size, pairs in zip(reversed(weight.shape), reversed(overlaps.shape), strict=False)
    ):
        raise ValueError(f"weight must broadcast to shape {list(overlaps.shape)}, got {list(weight.shape)}")
    return reduced(weight.to(overlaps.dtype) * torch.where(weight != 0, 1 - overlaps, 0), reduction)


def is_rotated(fmt: str) -> bool:
    return fmt in ("cxcywhr", "xywhr", "xyxyxyxy")


def from_torchvision(boxes1: Tensor, boxes2: Tensor, fmt: str) -> tuple[Tensor, Tensor]:
    """Both lists as `(cx, cy, w, h, angle)`, from a rotated format of torchvision's. Its degrees turn the other way."""
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    return _converted(boxes1, "boxes1", fmt), _converted(boxes2, "boxes2", fmt)


def _converted(boxes: Tensor, name: str, fmt: str) -> Tensor:
    columns = 8 if fmt == "xyxyxyxy" else 5
    if boxes.dim() < 2 or boxes.size(-1) != columns:
        raise ValueError(f"{name} must have shape [..., N, {columns}], got {list(boxes.shape)}")
    if fmt == "xyxyxyxy":
        x, y, x2, y2, x3, y3, _, _ = boxes.unbind(-1)
        width, height, angle = torch.hypot(x2 - x, y2 - y), torch.hypot(x3 - x2, y3 - y2), torch.atan2(y2 - y, x2 - x)
    else:
        x, y, width, height, degrees = boxes.unbind(-1)
        angle = degrees * (-math.pi / 180)
    if fmt != "cxcywhr":  # from the first corner to the centre
        cos, sin = angle.cos(), angle.sin()
        x, y = x + (width * cos - height * sin) / 2, y + (width * sin + height * cos) / 2
    return torch.stack([x, y, width, height, angle], dim=-1)
