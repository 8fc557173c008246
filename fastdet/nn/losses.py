"""SSD's loss, and the sampling and target assignment of the two-stage losses.

Every shape here depends on input shapes only: rows that do not count are masked, never removed.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet import ops
from fastdet.nn.boxes import BoxCoder, Targets, at_least_float, take_rows

Normalizer = Callable[[Tensor], Tensor]
"""Turns the count of samples behind a summed loss into its divisor."""


def at_least_one(count: Tensor) -> Tensor:
    return count.clamp(min=1)


def multibox_loss(
    deltas: Tensor,
    logits: Tensor,
    priors: Tensor,
    targets: Targets,
    coder: BoxCoder,
    normalizer: Normalizer = at_least_one,
) -> dict[str, Tensor]:
    """Cross-entropy on the positives and three hard negatives for each, and Smooth L1 on the positives.

    Args:
        deltas: `[B, P, 4]`, float.
        logits: `[B, P, 1 + classes]`, float, with the background first.
        priors: `[P, 4]`, in the pixels of `targets`. They are matched at IoU 0.5, and each box gets one of its own.
        targets: The batch's ground truth.
        coder: The encoding of `deltas`.
        normalizer: Turns the number of positives into the divisor of both sums.

    Returns:
        The scalar terms `class` and `box`, in fp32, or fp64 if `deltas` or `logits` is.
    """
    matches = ops.match_priors(
        priors, targets.boxes, targets.counts, positive_iou=0.5, negative_iou=0.5, force="bipartite"
    )
    losses, box_losses = ops.multibox_losses(
        deltas, logits, priors, targets.boxes, targets.labels, matches, stds=(coder.centre_std, coder.size_std)
    )
    # An image with objects has at least three negatives anyway, so the minimum only lets empty images teach.
    negative = ops.hard_negative_mask(losses.detach(), matches, ratio=3, min_negatives=3)
    positive = matches >= 0
    divisor = normalizer(positive.sum())
    return {
        "class": torch.where(positive | negative, losses, 0).sum() / divisor,
        "box": box_losses.sum() / divisor,
    }


def assign(targets: Targets, matches: Tensor) -> tuple[Tensor, Tensor]:
    """Each match's box `[B, N, 4]` and class `[B, N]`. Unmatched rows get a zero box and class 0, the background."""
    rows = matches.long().clamp(min=ops.BACKGROUND) + 1
    return take_rows(F.pad(targets.boxes, (0, 0, 1, 0)), rows), F.pad(targets.labels + 1, (1, 0)).gather(1, rows)


def class_losses(logits: Tensor, classes: Tensor) -> Tensor:
    return F.cross_entropy(at_least_float(logits).flatten(0, 1), classes.flatten(), reduction="none").view_as(classes)


def smooth_l1_sum(deltas: Tensor, wanted: Tensor, positive: Tensor, beta: float = 1.0) -> Tensor:
    """Smooth L1 summed over the positive rows. The other rows of `wanted` may hold anything."""
    errors = torch.where(positive[..., None], at_least_float(deltas) - wanted, 0)
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=beta)


def sample(matches: Tensor, keys: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draws `count` rows per image in the order of random `keys[N]`: positives up to their share, then background.

    The images share the keys, so that an image's sample does not depend on how a batch is split over processes.
    Returns their indices and their matches, which are `IGNORED` where an image has too few rows to give.
    """
    quota = min(max(1, int(count * positive_fraction)), len(keys))
    positive_keys, positives = torch.where(matches >= 0, keys, -1).topk(quota)
    ranks = torch.where(matches == ops.BACKGROUND, keys, -1)
    ranks = ranks.scatter(1, positives, torch.where(positive_keys >= 0, positive_keys + 1, ranks.gather(1, positives)))
    ranks, indices = ranks.topk(min(count, len(keys)))
    return indices, torch.where(ranks >= 0, matches.gather(1, indices), ops.IGNORED)
