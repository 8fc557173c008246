"""Non-maximum suppression as users write it today."""

from collections.abc import Callable

import torch
import torchvision
from torch import Tensor

from harness.checks import Found

BatchedNms = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def soft_nms_step(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Picks the best box and decays its neighbours linearly: the pick's score and index, and the new scores."""
    score, index = scores.max(0, keepdim=True)
    overlap = torchvision.ops.box_iou(boxes[index], boxes)[0]
    decays = overlap >= iou_threshold
    if labels is not None:
        decays &= labels == labels[index]
    return score, index, torch.where(decays, scores * (1 - overlap), scores).index_fill_(0, index, -1)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    min_score: float,
    limit: int,
    step: Callable[..., tuple[Tensor, Tensor, Tensor]] = soft_nms_step,
) -> tuple[Tensor, Tensor]:
    """Scores and indices from a vectorised loop that stops at `limit` boxes and syncs only at its end."""
    picked, indices = [scores[:0]], [scores[:0].long()]
    for _ in range(min(limit, len(scores))):
        score, index, scores = step(boxes, scores, labels, iou_threshold)
        picked.append(score)
        indices.append(index)
    final = torch.cat(picked)
    kept = final >= min_score
    return final[kept], torch.cat(indices)[kept]


def above(boxes: Tensor, scores: Tensor, threshold: float, top_k: int | None) -> Found:
    """One image's candidates, at most `top_k` a class, from boxes `[N, 4]` and scores `[N, C]`, with no loop."""
    if top_k is None:
        rows, labels = (scores > threshold).nonzero(as_tuple=True)
        return {"boxes": boxes[rows], "scores": scores[rows, labels], "labels": labels}
    best, rows = scores.topk(min(top_k, len(scores)), dim=0, sorted=False)
    ranks, labels = (best > threshold).nonzero(as_tuple=True)
    return {"boxes": boxes[rows[ranks, labels]], "scores": best[ranks, labels], "labels": labels}


def best_survivors(
    found: Found, iou_threshold: float, limit: int, batched_nms: BatchedNms = torchvision.ops.batched_nms
) -> Found:
    keep = batched_nms(found["boxes"], found["scores"], found["labels"], iou_threshold)[:limit]
    return {key: value[keep] for key, value in found.items()}
