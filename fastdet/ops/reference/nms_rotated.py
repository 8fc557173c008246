"""Suppression of rotated boxes as its sequential definition, and the steps around it for a batch."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops._arguments import choice
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.nms import result_type, score_precision
from fastdet.ops.reference.rotated import KINDS, OverlapKind, is_good, overlap

Rule = Literal["greedy", "fast"]
RULES = ("greedy", "fast")

# From boxes [B, R, 5], scores [B, R × k], labels [R × k] and a bound on an image's candidates, to padded indices.
Suppress = Callable[[Tensor, Tensor, Tensor | None, int], Tensor]

_ROWS_AT_ONCE = 128


def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    idxs: Tensor | None = None,
    kind: OverlapKind = "polygon",
    rule: Rule = "greedy",
) -> Tensor:
    """See `fastdet.ops.nms_rotated`."""
    number, is_fast = choice("kind", kind, KINDS), choice("rule", rule, RULES) == 1
    order = (is_good(boxes) & ~scores.isnan()).nonzero()[:, 0]
    order = order[scores[order].argsort(descending=True, stable=True)]
    boxes = boxes.detach()[order].to(box_precision(boxes))
    alive = torch.ones_like(order, dtype=torch.bool)
    for first in range(0, len(order), _ROWS_AT_ONCE):
        better, worse = slice(first, first + _ROWS_AT_ONCE), slice(first, None)
        beats = overlap(number, boxes[better, None], boxes[worse]) > iou_threshold
        if idxs is not None:
            beats &= idxs[order[better], None] == idxs[order[worse]]
        for place, beaten in enumerate(beats.triu(1), first):
            if is_fast or alive[place]:
                alive[worse] &= ~beaten
    return order[alive]


def multiclass_nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    kind: OverlapKind = "polygon",
    rule: Rule = "greedy",
    top_k: int | None = None,
    class_agnostic: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, ...]:
    """See `fastdet.ops.multiclass_nms_rotated`."""

    def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, _: int) -> Tensor:
        keep = scores.new_full((len(scores), max_detections), -1, dtype=torch.int64)
        boxes = boxes.repeat_interleave(scores.shape[1] // max(boxes.shape[1], 1), 1)
        for image in range(len(scores)):
            kept = nms_rotated(boxes[image], scores[image], iou_threshold, idxs=labels, kind=kind, rule=rule)
            keep[image, : len(kept)] = kept[:max_detections]
        return keep

    return detections(suppress, boxes, scores, score_threshold, top_k, class_agnostic, return_indices)


def detections(
    suppress: Suppress,
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    top_k: int | None,
    class_agnostic: bool,
    return_indices: bool,
) -> tuple[Tensor, ...]:
    """Chooses a batch's candidates, which are indexed by row × classes + class, and gathers those that are kept."""
    _check(boxes, scores, score_threshold, top_k)
    _, rows, classes = scores.shape
    boxes = (boxes if boxes.dim() == 4 else boxes[:, :, None]).detach().to(result_type(boxes))
    values = scores.detach().to(score_precision(scores))
    passes = values > score_threshold
    if top_k is not None and top_k < rows:
        order = values.where(passes & is_good(boxes), -torch.inf).argsort(dim=1, descending=True, stable=True)
        passes = passes.scatter(1, order[:, top_k:], False)
    labels = None if class_agnostic else torch.arange(classes, device=scores.device).repeat(rows)
    most = classes * (rows if top_k is None else min(rows, top_k))
    per_box, boxes, values = classes if boxes.shape[2] == 1 else 1, boxes.flatten(1, 2), values.flatten(1)
    keep = suppress(boxes, values.where(passes.flatten(1), torch.nan), labels, most)

    if rows == 0 or classes == 0:  # nothing is kept, but padding needs something to gather
        boxes, values, classes, per_box = F.pad(boxes, (0, 0, 0, 1)), F.pad(values, (0, 1)), 1, 1
    is_kept, index = keep >= 0, keep.clamp(min=0)
    best_boxes = boxes.gather(1, (index // per_box)[..., None].expand(-1, -1, 5)).where(is_kept[..., None], 0)
    best_scores = values.gather(1, index).where(is_kept, 0).to(result_type(scores))
    results = best_boxes, best_scores, (index % classes).where(is_kept, -1), is_kept.sum(1)
    return (*results, keep // classes) if return_indices else results


def _check(boxes: Tensor, scores: Tensor, score_threshold: float, top_k: int | None) -> None:
    if scores.dim() != 3:
        raise ValueError(f"scores must have shape [B, N, C], got {list(scores.shape)}")
    if boxes.shape != (*scores.shape[: 3 if boxes.dim() == 4 else 2], 5):
        raise ValueError(
            f"boxes must have shape [B, N, 5] or [B, N, C, 5] beside {list(scores.shape)}, got {list(boxes.shape)}"
        )
    if boxes.device != scores.device:
        raise ValueError(f"scores must be on {boxes.device}, got {scores.device}")
    if score_threshold != score_threshold:
        raise ValueError("score_threshold must not be NaN")
    if top_k is not None and top_k < 0:
        raise ValueError(f"top_k must not be negative, got {top_k}")
