"""Prior matching from the whole IoU matrix, and mining and sampling by sorting."""

from typing import Literal

import torch
import torch.nn.functional as F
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
    return highest(losses, matches == BACKGROUND, wanted)


def sample_matches(matches: Tensor, count: int, positive_fraction: float, *, keys: Tensor | None = None) -> Tensor:
    """See `fastdet.ops.sample_matches`."""
    keys = random_keys(matches) if keys is None else keys
    taken = highest(keys, matches >= 0, int(count * positive_fraction))
    taken |= highest(keys, matches == BACKGROUND, count - taken.sum(1, keepdim=True))
    is_taken, rows = F.pad(taken.int(), (0, count)).sort(dim=1, descending=True, stable=True)
    return rows.where(is_taken > 0, -1)[:, :count]


def random_keys(matches: Tensor) -> Tensor:
    return torch.rand(matches.shape, dtype=torch.float32, device=matches.device)


def highest(values: Tensor, eligible: Tensor, k: int | Tensor) -> Tensor:
    """Marks the `k` highest eligible values of each row. NaN is the highest, and equal values go by index."""
    order = values.argsort(dim=1, descending=True, stable=True)
    eligible = eligible.gather(1, order)
    return torch.zeros_like(eligible).scatter(1, order, eligible & (eligible.cumsum(1) <= k))


def _force_best(matches: Tensor, overlaps: Tensor) -> None:
    for box, row in enumerate(overlaps):
        matches[(row == row.max()) & (row > 0)] = box


def _force_bipartite(matches: Tensor, overlaps: Tensor) -> None:
    while overlaps.max() > 0:
        box, prior = divmod(int(overlaps.argmax()), overlaps.shape[1])  # the lowest box, then prior, on a tie
        matches[prior] = box
        overlaps[box] = 0
        overlaps[:, prior] = 0
