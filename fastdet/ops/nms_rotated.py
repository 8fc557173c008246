"""Non-maximum suppression of rotated boxes: of one list, or of a whole batch."""

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import choice, comparable_labels, constant, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.nms import score_precision
from fastdet.ops.reference.nms_rotated import RULES, Rule, detections
from fastdet.ops.reference.rotated import KINDS, OverlapKind

_INPUTS = "Tensor boxes, Tensor scores, Tensor? idxs, float iou_threshold, int kind, int rule"

_nms = define(f"nms_rotated({_INPUTS}) -> Tensor", waits=True)
_padded_nms = define(
    f"nms_rotated_padded({_INPUTS}, SymInt max_candidates, SymInt max_detections) -> (Tensor keep, Tensor counts)"
)


def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    idxs: Tensor | None = None,
    kind: OverlapKind = "polygon",
    rule: Rule = "greedy",
) -> Tensor:
    """NMS of rotated boxes: keeps each box unless a higher-scoring one overlaps it by more than `iou_threshold`.

    A box with a NaN score or a value that is not finite is never kept and suppresses nothing.

    Args:
        boxes: `[N, 5]` as `(cx, cy, w, h, angle)`, float or integer. The angle is in radians, and turns the x axis
            towards the y axis.
        scores: `[N]`, float or integer.
        iou_threshold: A box suppresses the lower-scoring boxes whose overlap with it is above this.
        idxs: `[N]` classes, of any real dtype and value. Boxes then suppress each other only within their class.
        kind: The overlap, as for `box_iou_rotated`.
        rule: Under `"greedy"` only a kept box suppresses others. Under `"fast"`, which is Ultralytics' rule, a box does
            so even if it has been suppressed itself.

    Returns:
        `[K]` int64 indices, best first. Equal scores go by index.
    """
    options = choice("kind", kind, KINDS), choice("rule", rule, RULES)
    if not has_kernels(boxes):
        return reference.nms_rotated(boxes, scores, iou_threshold, idxs=idxs, kind=kind, rule=rule)
    labels = None if idxs is None else comparable_labels(idxs)
    return _nms(constant(boxes), _in_fp32(scores.detach()), labels, iou_threshold, *options)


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
    """Turns a batch's rotated predictions into detections of a static shape, with no wait for the device.

    Args:
        boxes: `[B, N, 5]`, or `[B, N, C, 5]` with a box for each class, as `(cx, cy, w, h, angle)`, float or integer.
        scores: `[B, N, C]`, with no background column.
        score_threshold: Only scores above this take part.
        iou_threshold: As for `nms_rotated`.
        max_detections: `M`, the number of rows returned for each image.
        kind: As for `nms_rotated`.
        rule: As for `nms_rotated`.
        top_k: Only this many of each class's highest scores take part. By default all do.
        class_agnostic: Candidates of different classes suppress each other too, even two from the same row of `scores`.
        return_indices: Also returns each detection's row.

    Returns:
        `boxes [B, M, 5]`, `scores [B, M]`, int64 `labels [B, M]` from 0, int64 `counts [B]`, and if asked int64
        `indices [B, M]`. Rows are best first, and past an image's count they hold zeros, and label and index -1. Boxes
        and scores keep a float dtype, are fp32 for integers, and have no gradient.
    """
    options = choice("kind", kind, KINDS), choice("rule", rule, RULES)
    if not has_kernels(boxes):
        return reference.multiclass_nms_rotated(
            boxes,
            scores,
            score_threshold=score_threshold,
            iou_threshold=iou_threshold,
            max_detections=max_detections,
            kind=kind,
            rule=rule,
            top_k=top_k,
            class_agnostic=class_agnostic,
            return_indices=return_indices,
        )

    def suppress(boxes: Tensor, scores: Tensor, labels: Tensor | None, most: int) -> Tensor:
        return _padded_nms(boxes, _in_fp32(scores), labels, iou_threshold, *options, most, max_detections)[0]

    return detections(suppress, boxes, scores, score_threshold, top_k, class_agnostic, return_indices)


def _in_fp32(scores: Tensor) -> Tensor:
    """The kernels rank fp32. Scores that it cannot hold are replaced by their places in the order, which it can."""
    if score_precision(scores) == torch.float32:
        return scores.float()
    return (-scores.argsort(descending=True, stable=True).argsort()).float().where(scores == scores, torch.nan)


@torch.library.register_fake("fastdet::nms_rotated")
def _fake(boxes: Tensor, scores: Tensor, idxs: Tensor | None, *options: object) -> Tensor:
    require_one_device(boxes=boxes, scores=scores, idxs=idxs)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.register_fake("fastdet::nms_rotated_padded")
def _fake_padded(boxes: Tensor, scores: Tensor, idxs: Tensor | None, *options: int) -> tuple[Tensor, Tensor]:
    require_one_device(boxes=boxes, scores=scores, idxs=idxs)
    images = boxes.shape[0]
    return boxes.new_empty((images, options[-1]), dtype=torch.int64), boxes.new_empty(images, dtype=torch.int64)
