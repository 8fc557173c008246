"""The complete IoU loss (Zheng et al., 2020) as a formula, differentiated by autograd."""

import math
from typing import Literal

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision

Reduction = Literal["none", "mean", "sum"]

# A pair with a coordinate past the first number is scaled by the second, so that no square overflows. The loss does
# not depend on scale, and a power of two changes no digit.
_RESCALING = {torch.float32: (2.0**50, 2.0**-70), torch.float64: (2.0**500, 2.0**-520)}


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """See `fastdet.ops.complete_box_iou_loss`."""
    dtype = box_precision(boxes1, boxes2)
    pairs = torch.cat(torch.broadcast_tensors(boxes1.to(dtype), boxes2.to(dtype)), dim=-1)
    if weight is None:
        loss = _pair_loss(pairs, eps)
    else:
        counts = weight != 0
        loss = torch.where(counts, weight.to(dtype) * _pair_loss(torch.where(counts[..., None], pairs, 0), eps), 0)
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    if reduction == "mean":
        return loss.sum() / max(loss.numel(), 1)
    raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def _pair_loss(pairs: Tensor, eps: float) -> Tensor:
    """The loss of `[..., 8]` rows, each holding two boxes."""
    tiny = torch.finfo(pairs.dtype).tiny
    limit, shrink = _RESCALING[pairs.dtype]
    largest = pairs.detach().abs().amax(-1)
    scale = torch.where(largest > limit, torch.full_like(largest, shrink), 1)
    floor = (eps * scale * scale).clamp(min=tiny)
    low1, high1, low2, high2 = (pairs * scale[..., None]).split(2, dim=-1)
    size1, size2 = high1 - low1, high2 - low2

    overlap = torch.minimum(high1, high2) - torch.maximum(low1, low2)
    inter = torch.where((overlap > 0).all(-1), _area(overlap), 0)
    iou = inter / (_area(size1) + _area(size2) - inter).clamp(min=floor)

    diagonal = (torch.maximum(high1, high2) - torch.minimum(low1, low2)).square().sum(-1)
    distance = (((low1 - low2) + (high1 - high2)) / 2).square().sum(-1)

    v = 4 / math.pi**2 * (_aspect(size1, tiny) - _aspect(size2, tiny)).square()
    alpha = (v / (1 - iou + v).clamp(min=max(eps, tiny))).detach()
    loss = 1 - iou + distance / diagonal.clamp(min=floor) + alpha * v
    return loss * torch.where(largest.isfinite(), 1, torch.nan)


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _aspect(size: Tensor, tiny: float) -> Tensor:
    """The angle of a box's diagonal. A point has none: it counts as 0, with no gradient."""
    is_point = size.detach().square().sum(-1) < tiny
    return torch.atan2(torch.where(is_point, 0, size[..., 0] + 0.0), torch.where(is_point, 1, size[..., 1]))
