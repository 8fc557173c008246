"""Training targets for priors: which box each learns from, and which background priors count."""

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import choice, constant, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.matching import Force, random_keys

_match = define(
    "match_priors(Tensor priors, Tensor gt_boxes, Tensor gt_counts, float positive_iou, float negative_iou, int force, "
    "float min_iou) -> Tensor"
)
_mine = define("hard_negative_mask(Tensor losses, Tensor matches, float ratio, SymInt min_negatives) -> Tensor")

_sample = define("sample_matches(Tensor matches, Tensor keys, SymInt count, float positive_fraction) -> Tensor")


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
    """Matches each prior (anchor) to a ground-truth box by IoU.

    Args:
        priors: `[P, 4]` or `[B, P, 4]` as `(x1, y1, x2, y2)`, float.
        gt_boxes: `[B, G, 4]`, float. Rows past an image's count are padding.
        gt_counts: `[B]` integers from 0 to `G`.
        positive_iou: A prior whose best IoU is at least this gets that box.
        negative_iou: A prior whose best IoU is below this is background. At most `positive_iou`.
        force: `"bipartite"` (SSD) also gives each box a prior of its own, greedily by IoU. `"best"` (RPN) gives each
            box every prior that ties for its best IoU. `"none"` does neither.
        min_iou: A forced match needs an IoU that is above 0 and at least this.

    Returns:
        `[B, P]` int64: a row of `gt_boxes`, `BACKGROUND` (-1), or between the thresholds `IGNORED` (-2).
    """
    number = choice("force", force, ("none", "bipartite", "best"))
    if not has_kernels(priors):
        return reference.match_priors(
            priors,
            gt_boxes,
            gt_counts,
            positive_iou=positive_iou,
            negative_iou=negative_iou,
            force=force,
            min_iou=min_iou,
        )
    return _match(constant(priors), constant(gt_boxes), gt_counts, positive_iou, negative_iou, number, min_iou)


def hard_negative_mask(losses: Tensor, matches: Tensor, ratio: float = 3, min_negatives: int = 0) -> Tensor:
    """Marks each image's `max(floor(ratio × positives), min_negatives)` background priors with the largest loss.

    Args:
        losses: `[B, P]`, float. Equal losses go by index, and NaN is the largest.
        matches: `[B, P]` integers, from `match_priors`.
        ratio: The number of background priors to mark for each positive prior.
        min_negatives: The minimum number to mark in an image, if it has that many.

    Returns:
        `[B, P]` bool.
    """
    if not has_kernels(losses):
        return reference.hard_negative_mask(losses, matches, ratio, min_negatives)
    return _mine(losses.detach(), matches, ratio, min_negatives)


def sample_matches(matches: Tensor, count: int, positive_fraction: float, *, keys: Tensor | None = None) -> Tensor:
    """Samples a balanced set of positive and background priors from each image, as the R-CNNs do.

    Args:
        matches: `[B, P]` integers, from `match_priors`.
        count: The size of the sample. Background priors fill what the positives leave.
        positive_fraction: At most `int(count × positive_fraction)` of the sample have a box. From 0 to 1.
        keys: `[B, P]`, fp32. The priors of each kind with the highest keys are taken, and equal keys go by index. By
            default they come from `torch.rand`, so that the draw is uniform.

    Returns:
        `[B, count]` int64: the sampled priors in ascending order, then -1 if there were too few.
    """
    if not has_kernels(matches):
        return reference.sample_matches(matches, count, positive_fraction, keys=keys)
    return _sample(matches, random_keys(matches) if keys is None else keys.detach(), count, positive_fraction)


@torch.library.register_fake("fastdet::sample_matches")
def _fake_sample(matches: Tensor, keys: Tensor, count: int, positive_fraction: float) -> Tensor:
    require_one_device(matches=matches, keys=keys)
    return matches.new_empty((matches.shape[0], count), dtype=torch.int64)


@torch.library.register_fake("fastdet::match_priors")
def _fake_matches(priors: Tensor, gt_boxes: Tensor, gt_counts: Tensor, *_: object) -> Tensor:
    require_one_device(priors=priors, gt_boxes=gt_boxes, gt_counts=gt_counts)
    return priors.new_empty((gt_boxes.shape[0], priors.shape[-2]), dtype=torch.int64)


@torch.library.register_fake("fastdet::hard_negative_mask")
def _fake_mask(losses: Tensor, matches: Tensor, *_: object) -> Tensor:
    require_one_device(losses=losses, matches=matches)
    return losses.new_empty(losses.shape, dtype=torch.bool)
