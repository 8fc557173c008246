"""The overlap of every box of one list with every box of another, as a formula, differentiated by autograd."""

import torch
from torch import Tensor

from fastdet.ops.reference.box_iou_rotated import box_iou_rotated, from_torchvision, is_rotated
from fastdet.ops.reference.boxes import in_box_precision
from fastdet.ops.reference.overlap import COMPLETE, DISTANCE, GENERALIZED, IOU, overlap

_LIMITS = {torch.float32: 2.0**60, torch.float64: 2.0**508}  # below them, no square overflows


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """See `fastdet.ops.box_iou`."""
    if is_rotated(fmt):
        return box_iou_rotated(*from_torchvision(boxes1, boxes2, fmt))
    return pairwise(*corners(boxes1, boxes2, fmt), IOU, 0)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """See `fastdet.ops.generalized_box_iou`."""
    return pairwise(boxes1, boxes2, GENERALIZED, 0)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """See `fastdet.ops.distance_box_iou`."""
    return pairwise(boxes1, boxes2, DISTANCE, eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """See `fastdet.ops.complete_box_iou`."""
    return pairwise(boxes1, boxes2, COMPLETE, eps)


def pairwise(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> Tensor:
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    (a, nan1), (b, nan2) = _screened(boxes1[..., :, None, :]), _screened(boxes2[..., None, :, :])
    offset = (a[..., :2] + a[..., 2:]) / 2 - (b[..., :2] + b[..., 2:]) / 2
    tiny, nan = torch.finfo(a.dtype).tiny, nan1 + nan2
    return torch.where(nan == 0, overlap(kind, a, b, offset, a.new_full((), tiny), tiny, eps), nan)


def _screened(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes with the bad ones zeroed; and for each box 0, or a NaN whose gradient reaches that box alone."""
    good = (boxes.abs() < _LIMITS[boxes.dtype]).all(-1, keepdim=True)
    return torch.where(good, boxes, 0), torch.where(good, 0, boxes * torch.where(good, 0, torch.nan)).sum(-1)


def corners(boxes1: Tensor, boxes2: Tensor, fmt: str) -> tuple[Tensor, Tensor]:
    """Both lists as `(x1, y1, x2, y2)`."""
    if fmt == "xyxy":
        return boxes1, boxes2
    if fmt not in ("xywh", "cxcywh"):
        names = "'xyxy', 'xywh', 'cxcywh', 'cxcywhr', 'xywhr' or 'xyxyxyxy'"
        raise ValueError(f"Unsupported format: fmt must be {names}, got '{fmt}'")
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    return _corners(boxes1, "boxes1", fmt), _corners(boxes2, "boxes2", fmt)


def _corners(boxes: Tensor, name: str, fmt: str) -> Tensor:
    if boxes.dim() == 0 or boxes.size(-1) != 4:
        raise ValueError(f"{name} must have shape [..., N, 4], got {list(boxes.shape)}")
    point, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat([point, point + size] if fmt == "xywh" else [point - size / 2, point + size / 2], dim=-1)
