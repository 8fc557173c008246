"""Training targets for priors: which box each learns from, and which background priors count."""

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import choice, constant, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.matching import Force

_match = define(
    "match_priors(Tensor priors, Tensor gt_boxes, Tensor gt_counts, float positive_iou, float negative_iou, int force, "
    "float min_iou) -> Tensor"
)
_mine = define("hard_negative_mask(Tensor losses, Tensor matches, float ratio, SymInt min_negatives) -> Tensor")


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
    """`[B, P]`: each prior's best box at IoU `>= positive_iou`, -1 (background) below `negative_iou`, else -2.

    `priors` are `[P, 4]` or `[B, P, 4]`, and `gt_boxes` are `[B, G, 4]`, padded past `gt_counts[B]`.
    `force="bipartite"` (SSD) also gives each box a prior of its own, greedily by IoU. `force="best"` (RPN) gives each
    box every prior that ties for its best IoU. Forcing needs an IoU above 0 and at least `min_iou`.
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
    """`[B, P]` bool: each image's `max(ratio × positives, min_negatives)` background priors with the largest loss.

    `losses` are `[B, P]`, and `matches` come from `match_priors`. Equal losses go by index, and NaN is the largest.
    """
    if not has_kernels(losses):
        return reference.hard_negative_mask(losses, matches, ratio, min_negatives)
    return _mine(losses.detach(), matches, ratio, min_negatives)


@torch.library.register_fake("fastdet::match_priors")
def _fake_matches(priors: Tensor, gt_boxes: Tensor, gt_counts: Tensor, *_: object) -> Tensor:
    require_one_device(priors=priors, gt_boxes=gt_boxes, gt_counts=gt_counts)
    return priors.new_empty((gt_boxes.shape[0], priors.shape[-2]), dtype=torch.int64)


@torch.library.register_fake("fastdet::hard_negative_mask")
def _fake_mask(losses: Tensor, matches: Tensor, *_: object) -> Tensor:
    require_one_device(losses=losses, matches=matches)
    return losses.new_empty(losses.shape, dtype=torch.bool)
