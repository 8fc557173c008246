"""Suppression in standard ONNX, in fp32. A score of -inf marks a box that is dropped."""

import math
from typing import Any

import torch

from fastdet.ops._onnx.graph import DOUBLE, FLOAT, INT64, Graph, Value, columns, finite_rows, size_of, vector
from fastdet.ops.nms import METHODS

DROPPED = -math.inf
ALL = 2**31 - 1


def nms(op: Graph, boxes: Value, scores: Value, iou_threshold: float) -> Value:
    boxes, scores = _one_list(op, boxes, scores)
    return op.Gather(_hard(op, boxes, op.Unsqueeze(scores, [1]), iou_threshold, ALL), 2, axis=1)


def batched_nms(op: Graph, boxes: Value, scores: Value, idxs: Value, iou_threshold: float) -> Value:
    """Each class gets a row of scores in which the others' boxes are dropped. The picks are then sorted again."""
    boxes, scores = _one_list(op, boxes, scores)
    members = op.Equal(op.Unsqueeze(op.Unique(idxs)[0], [1]), idxs)
    by_class = op.Unsqueeze(op.Where(members, scores, DROPPED), [0])
    kept = op.Gather(_hard(op, boxes, by_class, iou_threshold, ALL), 2, axis=1)
    scores = op.Squeeze(scores, [0])
    survivors = op.ScatterElements(op.Expand(DROPPED, op.Shape(scores)), kept, op.Gather(scores, kept))
    return op.TopK(survivors, op.Shape(kept))[1]


def soft_nms(
    op: Graph,
    boxes: Value,
    scores: Value,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
    idxs: Value | None,
    max_output: Value | None,
) -> tuple[Value, Value]:
    dtype, count = DOUBLE if op.is_double(scores) else FLOAT, size_of(op, scores, 0)
    boxes, scores = _one_list(op, boxes, scores)
    labels = op.Expand(0, op.Shape(scores)) if idxs is None else op.Unsqueeze(op.Unique(idxs)[2], [0])
    limit = count if max_output is None else op.Min(count, max_output)
    picked, picks = _soft(op, boxes, scores, labels, limit, iou_threshold, sigma, min_score, method, offset)
    kept = op.Squeeze(op.Greater(picked, DROPPED), [0])
    picked, picks = (op.Compress(op.Squeeze(values, [0]), kept, axis=0) for values in (picked, picks))
    return op.Cast(picked, to=dtype), picks


def multiclass_nms(op: Graph, *arguments: Any, **options: Any) -> tuple[Value, ...]:
    return multiclass_nms_with_indices(op, *arguments, **options)[:4]


def multiclass_nms_with_indices(
    op: Graph,
    boxes: Value,
    scores: Value,
    score_threshold: float,
    iou_threshold: float,
    max_detections: Value,
    method: int,
    sigma: float,
    min_score: float,
    top_k: Value | None,
    class_agnostic: bool = False,
) -> tuple[Value, ...]:
    """Within an image, a candidate is known by its place in the flattened scores."""
    box_dtype, score_dtype = (DOUBLE if op.is_double(values) else FLOAT for values in (boxes, scores))
    classes = size_of(op, scores, 2)
    boxes, scores = _candidates(op, boxes, scores, score_threshold, top_k)
    if METHODS[method] == "hard" and not class_agnostic:
        scores = _survivors_by_class(op, boxes, scores, iou_threshold, max_detections)
    # Spare candidates, all dropped, leave something to pick when there are too few.
    scores = op.Flatten(scores, axis=1)
    boxes = op.Pad(_boxes_like(op, boxes, scores), vector(op, 0, 0, 0, 0, max_detections, 0))
    scores = op.Pad(scores, vector(op, 0, 0, 0, max_detections), DROPPED)
    if METHODS[method] == "hard":
        if class_agnostic:
            scores = _survivors(op, boxes, scores, iou_threshold, max_detections)
        scores, places = op.TopK(scores, vector(op, max_detections))
    else:
        places = _live_places(op, scores)
        labels = op.Mod(places, 1 if class_agnostic else classes)
        live = _take(op, boxes, places), op.GatherElements(scores, places, axis=1), labels
        scores, picks = _soft(op, *live, max_detections, iou_threshold, sigma, min_score, method, 0)
        places = op.GatherElements(places, picks, axis=1)
    kept = op.Greater(scores, DROPPED)
    return (
        op.Cast(op.Where(op.Unsqueeze(kept, [2]), _take(op, boxes, places), 0.0), to=box_dtype),
        op.Cast(op.Where(kept, scores, 0.0), to=score_dtype),
        op.Where(kept, op.Mod(places, classes), -1),
        _count(op, kept),
        op.Where(kept, op.Div(places, classes), -1),
    )


def _one_list(op: Graph, boxes: Value, scores: Value) -> tuple[Value, Value]:
    """`[1, N, 4]` and `[1, N]`, with what is never kept dropped. A true score of -inf is not, so it is raised."""
    boxes, scores = (op.Unsqueeze(op.Cast(values, to=FLOAT), [0]) for values in (boxes, scores))
    takes_part = op.And(finite_rows(op, boxes, 2), op.Not(op.IsNaN(scores)))
    return boxes, op.Where(takes_part, op.Max(scores, torch.finfo(torch.float32).min), DROPPED)


def _candidates(op: Graph, boxes: Value, scores: Value, threshold: float, top_k: Value | None) -> tuple[Value, Value]:
    """`[B, N, C, 4]` and `[B, N, C]`, with all that is no candidate dropped."""
    boxes = op.Cast(boxes if len(boxes.shape) == 4 else op.Unsqueeze(boxes, [2]), to=FLOAT)
    scores, shape = op.Cast(scores, to=FLOAT), op.Shape(scores)
    scores = op.Where(op.And(finite_rows(op, boxes, 3), op.Greater(scores, float(threshold))), scores, DROPPED)
    if top_k is not None:
        best, rows = op.TopK(scores, vector(op, op.Min(size_of(op, scores, 1), top_k)), axis=1)
        scores = op.ScatterElements(op.Expand(DROPPED, shape), rows, best, axis=1)
    return op.Expand(boxes, op.Concat(shape, vector(op, 4), axis=0)), scores


def _hard(op: Graph, boxes: Value, scores: Value, iou_threshold: float, limit: Value) -> Value:
    """ONNX's op, on `[B, N, 4]` and `[B, C, N]`. It would turn an inverted box round, so that is made flat."""
    if not iou_threshold >= 0:
        raise ValueError(f"in ONNX, iou_threshold must not be negative, got {iou_threshold}")
    low = columns(op, boxes, 0, 2)
    boxes = op.Concat(low, op.Max(low, columns(op, boxes, 2, 4)), axis=2)
    return op.NonMaxSuppression(boxes, scores, vector(op, limit), [min(float(iou_threshold), 1.0)], [DROPPED])


def _survivors(op: Graph, boxes: Value, scores: Value, iou_threshold: float, limit: Value) -> Value:
    """The `scores` of lists, `[L, N]`, with the suppressed dropped."""
    scores = op.Unsqueeze(scores, [1])
    kept = _hard(op, boxes, scores, iou_threshold, limit)
    return op.Squeeze(op.ScatterND(op.Expand(DROPPED, op.Shape(scores)), kept, op.GatherND(scores, kept)), [1])


def _survivors_by_class(op: Graph, boxes: Value, scores: Value, iou_threshold: float, limit: Value) -> Value:
    """The same for `[B, N, C]`. ONNX's classes share their boxes, so each of ours is a list of its own."""
    by_class = op.Transpose(scores, perm=[0, 2, 1])
    lists = op.Flatten(by_class, axis=2)
    corners = _boxes_like(op, op.Transpose(boxes, perm=[0, 2, 1, 3]), lists)
    lists = _survivors(op, corners, lists, iou_threshold, limit)
    return op.Transpose(op.Reshape(lists, op.Shape(by_class), allowzero=1), perm=[0, 2, 1])


def _soft(
    op: Graph,
    boxes: Value,
    scores: Value,
    labels: Value,
    limit: Value,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> tuple[Value, ...]:
    """The scores and the indices of each list's picks, both `[L, limit]`."""
    from fastdet.ops._onnx.decay_loop import decay_loop_for  # needs onnxscript, which `dynamo=False` does not

    planes = op.Transpose(boxes, perm=[2, 0, 1])
    low, high = op.Slice(planes, [0], [2], [0]), op.Slice(planes, [2], [4], [0])
    numbers = map(float, (iou_threshold, sigma, min_score, offset))
    flags = METHODS[method] == "gaussian", METHODS[method] == "linear"
    return op.call(decay_loop_for(op.opset), low, high, scores, labels, vector(op, limit), *numbers, *flags)


def _live_places(op: Graph, scores: Value) -> Value:
    """Where each list's candidates are, in order. Lists with fewer than the longest go on with dropped places."""
    live = op.Greater(scores, DROPPED)
    return op.TopK(op.Cast(live, to=FLOAT), op.Max(op.ReduceMax(_count(op, live)), 1))[1]


def _count(op: Graph, mask: Value) -> Value:
    return op.ReduceSum(op.Cast(mask, to=INT64), [1], keepdims=0)


def _boxes_like(op: Graph, boxes: Value, scores: Value) -> Value:
    return op.Reshape(boxes, op.Concat(op.Shape(scores), vector(op, 4), axis=0), allowzero=1)


def _take(op: Graph, boxes: Value, places: Value) -> Value:
    return op.GatherND(boxes, op.Unsqueeze(places, [2]), batch_dims=1)
