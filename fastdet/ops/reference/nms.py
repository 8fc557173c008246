"""Non-maximum suppression as its sequential definition: pick the best box, lower its neighbours' scores, repeat."""

from typing import Literal

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision, iou

SoftMethod = Literal["linear", "gaussian", "naive"]
SuppressionMethod = Literal["hard", "linear", "gaussian", "naive"]


def score_precision(scores: Tensor) -> torch.dtype:
    """The type that scores are ranked and decayed in: fp32 where that holds them exactly, and otherwise fp64."""
    return box_precision(scores) if scores.is_floating_point() else torch.float64


def result_type(values: Tensor) -> torch.dtype:
    """Results keep a floating-point input's type; integers come back as fp32."""
    return values.dtype if values.is_floating_point() else torch.float32


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """See `fastdet.ops.nms`."""
    return _pick(boxes, scores, None, "hard", iou_threshold)[1]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """See `fastdet.ops.batched_nms`."""
    return _pick(boxes, scores, idxs, "hard", iou_threshold)[1]


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: SoftMethod = "linear",
    offset: int = 0,
    *,
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    """See `fastdet.ops.soft_nms`."""
    decayed, keep = _pick(boxes, scores, idxs, method, iou_threshold, sigma, min_score, offset, max_output)
    dtype = torch.promote_types(result_type(boxes), result_type(scores))
    return torch.cat([boxes.detach()[keep].to(dtype), decayed[:, None].to(dtype)], dim=1), keep


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    method: SuppressionMethod = "hard",
    sigma: float = 0.5,
    min_score: float = 1e-3,
    top_k: int | None = None,
    class_agnostic: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, ...]:
    """See `fastdet.ops.multiclass_nms`."""
    batch, _, classes = scores.shape
    best_boxes = boxes.new_zeros(batch, max_detections, 4, dtype=result_type(boxes))
    best_scores = scores.new_zeros(batch, max_detections, dtype=result_type(scores))
    labels = scores.new_full((batch, max_detections), -1, dtype=torch.int64)
    indices = labels.clone()
    boxes = (boxes if boxes.dim() == 4 else boxes[:, :, None]).detach().expand(-1, -1, classes, -1)
    scores = scores.detach().to(score_precision(scores))
    for image in range(batch):
        corners, values = boxes[image].flatten(0, 1), scores[image].flatten()  # indexed by row × classes + class
        eligible = (values > score_threshold) & corners.isfinite().all(1)
        lists = [
            _best_first(values[label::classes], eligible[label::classes])[:top_k] * classes + label
            for label in range(classes)
        ]
        final = torch.full_like(values, torch.nan)  # NaN marks what was not kept
        for members in [torch.cat(lists)] if class_agnostic and lists else lists:
            places = members.sort().values
            decayed, keep = _pick(
                corners[places], values[places], None, method, iou_threshold, sigma, min_score, 0, max_detections
            )
            final[places[keep]] = decayed
        best = _best_first(final, ~final.isnan())[:max_detections]
        best_boxes[image, : len(best)] = corners[best]
        best_scores[image, : len(best)] = final[best]
        labels[image, : len(best)] = best % classes
        indices[image, : len(best)] = best // classes
    return best_boxes, best_scores, labels, (labels >= 0).sum(1), *[indices] * return_indices


def _best_first(scores: Tensor, eligible: Tensor) -> Tensor:
    indices = eligible.nonzero()[:, 0]
    return indices[scores[indices].argsort(descending=True, stable=True)]


def _pick(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    method: SuppressionMethod,
    iou_threshold: float,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    offset: int = 0,
    limit: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The scores, as they stood when picked, and the indices of the picked boxes."""
    boxes = boxes.detach().to(box_precision(boxes))
    scores = scores.detach().to(score_precision(scores), copy=True)
    floor = -torch.inf if method == "hard" else min_score
    left = (boxes.isfinite().all(1) & (scores >= floor)).nonzero()[:, 0]
    keep: list[int] = []
    while len(left) and len(keep) != limit:
        best = int(left[scores[left].argmax()])  # the first of equal scores
        keep.append(best)
        left = left[left != best]
        others = left if labels is None else left[labels[left] == labels[best]]
        overlap = iou(boxes[best], boxes[others], offset)
        scores[others] *= _decay(overlap, method, iou_threshold, sigma).to(scores.dtype)
        left = left[scores[left] >= floor]
    indices = torch.tensor(keep, dtype=torch.int64, device=boxes.device)
    return scores[indices], indices


def _decay(overlap: Tensor, method: SuppressionMethod, iou_threshold: float, sigma: float) -> Tensor:
    """The factor on a score. NaN removes the box, since it passes no comparison."""
    if method == "hard":
        return torch.where(overlap > iou_threshold, torch.nan, 1.0)
    if method == "naive":
        return torch.where(overlap >= iou_threshold, 0.0, 1.0)
    if method == "linear":
        return torch.where(overlap >= iou_threshold, 1 - overlap, 1.0)
    if method == "gaussian":
        return torch.where(overlap > 0, torch.exp(-(overlap * overlap) / sigma), 1.0)
    raise ValueError(f"method must be 'hard', 'linear', 'gaussian' or 'naive', got {method!r}")
