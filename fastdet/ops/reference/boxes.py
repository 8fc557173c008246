"""The box arithmetic that the reference ops share. csrc/common/box.h does the same operations in the same order."""

import torch
from torch import Tensor


def box_precision(*boxes: Tensor) -> torch.dtype:
    """The type that box arithmetic runs in: fp64 if any argument is, and otherwise fp32."""
    return torch.float64 if any(each.dtype == torch.float64 for each in boxes) else torch.float32


def in_box_precision(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Both in their `box_precision`, in a form that TorchScript reads."""
    dtype = torch.float64 if torch.float64 in (boxes1.dtype, boxes2.dtype) else torch.float32
    return boxes1.to(dtype), boxes2.to(dtype)


def iou(a: Tensor, b: Tensor, offset: int = 0) -> Tensor:
    """IoU of boxes `[..., 4]`, broadcast. It is 0 where they share no area, or where either area is not finite."""
    overlap = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2]) + offset).clamp(min=0)
    inter = overlap[..., 0] * overlap[..., 1]
    ratio = inter / (_area(a, offset) + _area(b, offset) - inter)
    return torch.where(ratio > 0, ratio, 0)


def _area(boxes: Tensor, offset: int) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] + offset) * (boxes[..., 3] - boxes[..., 1] + offset)
