"""The dense assigners, an image at a time, from the whole `[G, P]` matrix of pairs."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision, iou
from fastdet.ops.reference.matching import BACKGROUND, highest

DynamicCost = Literal["yolox", "rtmdet"]


def task_aligned_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_counts: Tensor,
    *,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float = 0.0,
    keep: int | None = None,
) -> tuple[Tensor, Tensor]:
    """See `fastdet.ops.task_aligned_assign`."""

    def assign(image: int, own_scores: Tensor, predicted: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        half = (truth[..., 2:] - truth[..., :2]).clamp(min=min_size) / 2
        inside = _inside(points.to(truth), _centres(truth) - half, _centres(truth) + half)
        overlaps = _complete_iou(truth, predicted)
        alignment = (own_scores.double() ** alpha * overlaps.double() ** beta).to(truth.dtype)
        alignment = alignment.where(overlaps > 0, overlaps)
        held = _resolved(highest(alignment, inside & ~(alignment <= 0), top_k), overlaps, inside)
        held = held if keep is None else highest(alignment, held, keep)
        overlap, best = (each.where(held, 0).amax(1, keepdim=True) for each in (overlaps, alignment))
        return held, alignment * overlap / (best + 1e-9)

    return _each_image(assign, scores, boxes, gt_boxes, gt_labels, gt_counts)


def dynamic_k_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    strides: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_counts: Tensor,
    *,
    cost: DynamicCost = "yolox",
    top_k: int = 10,
    radius: float = 2.5,
    iou_weight: float = 3.0,
    class_weight: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """See `fastdet.ops.dynamic_k_assign`."""
    background = _background_cost(scores.detach().cpu().double(), cost).to(box_precision(boxes, gt_boxes))

    def assign(image: int, own_scores: Tensor, predicted: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        at, steps, centres = points.to(truth), strides.to(truth), _centres(truth)
        inside, overlaps = _inside(at, truth[..., :2], truth[..., 2:]), iou(truth, predicted)
        x, target = own_scores.double(), overlaps.double()
        if cost == "yolox":
            central = _inside(at, centres - radius * steps[:, None], centres + radius * steps[:, None])
            candidates, place = (inside | central).any(0), 1e5 * ~(inside & central)
            own = (-x.clamp(0, 1)).log1p().clamp(min=-100) - x.clamp(0, 1).log().clamp(min=-100)
        else:
            distance = (at - centres).square().sum(-1).sqrt() / steps
            candidates, place = inside.any(0), 10 ** (distance.double() - radius)
            own = (F.softplus(x) - x * target) * (target - x.sigmoid()) ** 2 - F.softplus(x) * x.sigmoid() ** 2
        total = (class_weight * (background[image] + own) - iou_weight * (target + 1e-7).log() + place).to(truth.dtype)
        gain, candidates = -total.nan_to_num(math.inf, math.inf), candidates.expand_as(total)
        k = target.where(highest(overlaps, candidates, top_k), 0).sum(1, keepdim=True).long().clamp(1, top_k)
        return _resolved(highest(gain, candidates, k), gain, candidates), overlaps

    return _each_image(assign, scores, boxes, gt_boxes, gt_labels, gt_counts)


def _background_cost(scores: Tensor, cost: str) -> Tensor:
    """Each point's class cost `[B, P]` if the target of every class were 0."""
    if cost == "yolox":
        return -(1 - scores).clamp(0, 1).log().clamp(min=-100).sum(-1)
    if cost == "rtmdet":
        return (F.softplus(scores) * scores.sigmoid() ** 2).sum(-1)
    raise ValueError(f"cost must be 'yolox' or 'rtmdet', got {cost!r}")


def _each_image(
    assign: Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    scores: Tensor,
    boxes: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`assign` gets the scores `[G, P]` of each box's class, boxes `[P, 4]` and truth `[G, 1, 4]`, and gives the pairs
    that it chose and their quality. It runs on the CPU, since not every device has fp64."""
    dtype, device = box_precision(boxes, gt_boxes), scores.device
    scores, boxes, gt_boxes = (each.detach().cpu().to(dtype) for each in (scores, boxes, gt_boxes))
    classes, scores = scores.shape[2], F.pad(scores, (0, 1), value=math.nan)
    labels = gt_labels.cpu().long()
    labels = labels.where((labels >= 0) & (labels < classes), classes)
    matches, quality = torch.full(scores.shape[:2], BACKGROUND), scores.new_zeros(scores.shape[:2])
    for image, count in enumerate(gt_counts.clamp(0, gt_boxes.shape[1]).tolist()):
        if count and scores.shape[1]:
            own_scores = scores[image].T[labels[image, :count]]
            held, values = assign(image, own_scores, boxes[image], gt_boxes[image, :count, None])
            box, point = held.nonzero(as_tuple=True)
            matches[image, point], quality[image, point] = box, values[box, point]
    return matches.to(device), quality.to(device)


def _resolved(claims: Tensor, values: Tensor, eligible: Tensor) -> Tensor:
    """A point that several boxes claim goes to the eligible box with the highest value."""
    return claims.where(claims.sum(0) < 2, highest(values.T, eligible.T, 1).T)


def _inside(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((points > low) & (points < high)).all(-1)


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _complete_iou(truth: Tensor, predicted: Tensor) -> Tensor:
    """Raised to 0, and NaN where the prediction is not finite."""
    plain, v = iou(truth, predicted), (_aspect(truth) - _aspect(predicted)).square()
    hull = torch.maximum(truth[..., 2:], predicted[..., 2:]) - torch.minimum(truth[..., :2], predicted[..., :2])
    offset = (_centres(truth) - _centres(predicted)).square().sum(-1)
    complete = plain - offset / hull.square().sum(-1) - v * v / (1 - plain + v + 1e-7)
    return complete.where((complete > 0) & (plain > 0), 0).where(predicted.isfinite().all(-1), math.nan)


def _aspect(boxes: Tensor) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).double().unbind(-1)
    return (2 / math.pi * torch.atan2(width, height)).to(boxes.dtype)
