"""Non-maximum suppression as users write it today."""

from collections.abc import Callable, Sequence

import torch
import torchvision
from torch import Tensor

from harness.checks import Found

BatchedNms = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def soft_nms_step(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Picks each image's best score and decays its neighbours linearly: that score, its index, and the new scores."""
    classes = scores.shape[2]
    score, index = scores.flatten(1).max(1, keepdim=True)
    rows = index // classes if classes > 1 else index
    overlap = torchvision.ops.box_iou(boxes, boxes.gather(1, rows[..., None].expand(-1, 1, 4)))
    decays = overlap >= iou_threshold
    if classes > 1:
        decays = decays & (torch.arange(classes, device=index.device) == index[..., None] % classes)
    decayed = torch.where(decays, scores * (1 - overlap), scores)
    return score, index, decayed.flatten(1).scatter_(1, index, -1).view_as(scores)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    steps: int,
    step: Callable[..., tuple[Tensor, Tensor, Tensor]] = soft_nms_step,
) -> tuple[Tensor, Tensor]:
    """A loop with no wait over boxes `[B, N, 4]` and scores `[B, N, C]`. Gives scores and flat indices `[B, steps]`."""
    picked, indices = [], []
    for _ in range(steps):
        score, index, scores = step(boxes, scores, iou_threshold)
        picked.append(score)
        indices.append(index)
    return torch.cat(picked, 1), torch.cat(indices, 1)


def as_rows(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """`[B, K, 6]`, so that one gather or one copy moves all three."""
    return torch.cat([boxes, scores[..., None], labels[..., None].to(boxes.dtype)], 2)


def rank(rows: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """All of batched NMS that needs no wait: the sorted rows, boxes moved apart by class, and how many scores pass."""
    rows = rows.take_along_dim(rows[..., 4:5].argsort(1, descending=True), dim=1)
    return rows, rows[..., :4] + rows[..., 5:] * (rows[..., :4].max() + 1), (rows[..., 4] > threshold).sum(1)


def survivors(ranked: Sequence[Tensor], iou_threshold: float, limit: int) -> list[Tensor]:
    """Each image's rows after torchvision's NMS, which waits for the device. On a CPU it is faster class by class."""
    kept = []
    for rows, apart, count in zip(ranked[0], ranked[1], ranked[2].tolist(), strict=True):
        scores = rows[:count, 4]
        if rows.is_cpu:
            keep = torchvision.ops.batched_nms(rows[:count, :4], scores, rows[:count, 5].long(), iou_threshold)
        else:
            keep = torchvision.ops.nms(apart[:count], scores, iou_threshold)
        kept.append(rows[keep[:limit]])
    return kept


def above(boxes: Tensor, scores: Tensor, threshold: float, top_k: int) -> Found:
    """One image's candidates, at most `top_k` a class, from boxes `[N, 4]` and scores `[N, C]`, with no loop."""
    best, rows = scores.topk(min(top_k, len(scores)), dim=0, sorted=False)
    ranks, labels = (best > threshold).nonzero(as_tuple=True)
    return {"boxes": boxes[rows[ranks, labels]], "scores": best[ranks, labels], "labels": labels}


def best_survivors(found: Found, iou_threshold: float, limit: int, batched_nms: BatchedNms) -> Found:
    keep = batched_nms(found["boxes"], found["scores"], found["labels"], iou_threshold)[:limit]
    return {key: value[keep] for key, value in found.items()}
