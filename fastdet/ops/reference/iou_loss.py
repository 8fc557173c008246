"""The GIoU, DIoU and CIoU losses as formulas, differentiated by autograd."""

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.losses import Reduction, reduced
from fastdet.ops.reference.overlap import COMPLETE, DISTANCE, GENERALIZED, overlap

# A pair with a coordinate past the first number is scaled by the second, so that no square overflows. The loss does
# not depend on scale, and a power of two changes no digit.
_RESCALING = {torch.float32: (2.0**50, 2.0**-70), torch.float64: (2.0**500, 2.0**-520)}


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """See `fastdet.ops.generalized_box_iou_loss`."""
    return reduced(_losses(GENERALIZED, boxes1, boxes2, eps, weight), reduction)


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """See `fastdet.ops.distance_box_iou_loss`."""
    return reduced(_losses(DISTANCE, boxes1, boxes2, eps, weight), reduction)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """See `fastdet.ops.complete_box_iou_loss`."""
    return reduced(_losses(COMPLETE, boxes1, boxes2, eps, weight), reduction)


def _losses(kind: int, boxes1: Tensor, boxes2: Tensor, eps: float, weight: Tensor | None) -> Tensor:
    dtype = box_precision(boxes1, boxes2)
    pairs = torch.cat(torch.broadcast_tensors(boxes1.to(dtype), boxes2.to(dtype)), dim=-1)
    if weight is None:
        return _pair_loss(kind, pairs, eps)
    counts = weight != 0
    return torch.where(counts, weight.to(dtype) * _pair_loss(kind, torch.where(counts[..., None], pairs, 0), eps), 0)


def _pair_loss(kind: int, pairs: Tensor, eps: float) -> Tensor:
    """The loss of `[..., 8]` rows, each holding two boxes."""
    tiny = torch.finfo(pairs.dtype).tiny
    limit, shrink = _RESCALING[pairs.dtype]
    largest = pairs.detach().abs().amax(-1)
    scale = torch.where(largest > limit, torch.full_like(largest, shrink), 1)
    a, b = (pairs * scale[..., None]).split(4, dim=-1)
    offset = ((a - b)[..., :2] + (a - b)[..., 2:]) / 2
    loss = 1 - overlap(kind, a, b, offset, (eps * scale * scale).clamp(min=tiny), max(eps, tiny), 0)
    return loss * torch.where(largest.isfinite(), 1, torch.nan)
