"""Prior matching from the whole IoU matrix, and hard negative mining by sorting."""

from typing import Literal

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision, iou

Force = Literal["none", "bipartite", "best"]

BACKGROUND = -1
IGNORED = -2


def match_priors(
    priors: Tensor,
    gt_boxes: Tensor,
    gt_counts: Tensor,
    *,
    positive_iou: float,
    negative_iou: float,
    force: Force = "none",
    min_iou: float = 0.0,
) -> Tensor:
    """See `fastdet.ops.match_priors`."""
    if force not in ("none", "bipartite", "best"):
        raise ValueError(f"force must be 'none', 'bipartite' or 'best', got {force!r}")
    dtype = box_precision(priors, gt_boxes)
    priors = priors.detach().to(dtype).expand(len(gt_boxes), -1, -1)
    matches = priors.new_full(priors.shape[:2], BACKGROUND, dtype=torch.int64)
    for image, count in enumerate(gt_counts.tolist()):
        overlaps = iou(gt_boxes[image, : max(count, 0), None].detach().to(dtype), priors[image])
        if overlaps.numel() == 0:
            continue
        best, box = overlaps.max(0)  # the first of equal overlaps
        matches[image] = torch.where(best >= positive_iou, box, torch.where(best < negative_iou, BACKGROUND, IGNORED))
        overlaps[overlaps < min_iou] = 0
        if force == "best":
            _force_best(matches[image], overlaps)
        elif force == "bipartite":
            _force_bipartite(matches[image], overlaps)
    return matches


def hard_negative_mask(losses: Tensor, matches: Tensor, ratio: float = 3, min_negatives: int = 0) -> Tensor:
    """See `fastdet.ops.hard_negative_mask`."""
    positives = (matches >= 0).sum(1, keepdim=True).cpu()  # not every device has fp64
    wanted = (positives.double() * ratio).clamp(min=min_negatives).clamp(max=losses.shape[1]).long().to(losses.device)
    order = losses.argsort(dim=1, descending=True, stable=True)  # NaN sorts as the largest
    background = (matches == BACKGROUND).gather(1, order)
    return torch.zeros_like(background).scatter(1, order, background & (background.cumsum(1) <= wanted))


def _force_best(matches: Tensor, overlaps: Tensor) -> None:
    for box, row in enumerate(overlaps):
        matches[(row == row.max()) & (row > 0)] = box


def _force_bipartite(matches: Tensor, overlaps: Tensor) -> None:
    while overlaps.max() > 0:
        box, prior = divmod(int(overlaps.argmax()), overlaps.shape[1])  # the lowest box, then prior, on a tie
        matches[prior] = box
        overlaps[box] = 0
        overlaps[:, prior] = 0
