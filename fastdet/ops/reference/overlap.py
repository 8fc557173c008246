"""IoU and its penalised kinds (Rezatofighi et al., 2019; Zheng et al., 2020), as csrc/common/overlap.h has them."""

import math

import torch
from torch import Tensor

IOU, GENERALIZED, DISTANCE, COMPLETE = range(4)


def overlap(kind: int, a: Tensor, b: Tensor, offset: Tensor, floor: Tensor, alpha_floor: float, added: float) -> Tensor:
    """Of boxes `[..., 4]`, broadcast, whose centres are `offset` apart. `Guards` in the header explains the rest."""
    low1, high1, low2, high2 = a[..., :2], a[..., 2:], b[..., :2], b[..., 2:]
    shared = torch.minimum(high1, high2) - torch.maximum(low1, low2)
    inter = torch.where((shared > 0).all(-1), _area(shared), 0)
    union = _area(high1 - low1) + _area(high2 - low2) - inter
    iou = inter / union.clamp(min=floor)
    if kind == IOU:
        return iou

    hull = torch.maximum(high1, high2) - torch.minimum(low1, low2)
    if kind == GENERALIZED:
        area = _area(hull)
        return iou - torch.where(area > 0, area - union, 0) / area.clamp(min=floor)

    distance = offset.square().sum(-1) / (hull.square().sum(-1) + added).clamp(min=floor)
    if kind == DISTANCE:
        return iou - distance

    v = 4 / math.pi**2 * (_aspect(high1 - low1) - _aspect(high2 - low2)).square()
    alpha = (v / (1 - iou + v + added).clamp(min=alpha_floor)).detach()
    return iou - distance - alpha * v


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _aspect(size: Tensor) -> Tensor:
    """The angle of a box's diagonal. A point has none: it counts as 0, with no gradient."""
    is_point = size.detach().square().sum(-1) < torch.finfo(size.dtype).tiny
    return torch.atan2(torch.where(is_point, 0, size[..., 0] + 0.0), torch.where(is_point, 1, size[..., 1]))
