"""The ops that the detectors use, written in standard ONNX. Each function takes its torch op's arguments.

Shapes are those of the traced example. Only counts that depend on the data, such as the RoIs on a level, vary.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import BOOL, INT64
from onnxscript import opset18 as op

from fastdet.interop.onnx_soft_nms import decay_loop
from fastdet.ops.nms import METHODS

OPSET = 18
Value = Any  # a tensor in the graph being built


def upsample_concat(tensors: Sequence[Value], height: int, width: int, align_corners: bool) -> Value:
    mode = "align_corners" if align_corners else "half_pixel"
    resized = [
        x
        if tuple(x.shape[2:]) == (height, width)
        else op.Resize(
            x, None, None, _ints(*x.shape[:2], height, width), mode="linear", coordinate_transformation_mode=mode
        )
        for x in tensors
    ]
    return op.Concat(*resized, axis=1)


def multiscale_roi_align(
    features: Sequence[Value],
    rois: Value,
    scales: Sequence[float],
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
    finest_scale: float,
) -> Value:
    """One RoiAlign for each level's RoIs, then a Gather that restores their order and gives padding a row of zeros."""
    images, boxes = op.Cast(op.Gather(rois, _int(0), axis=1), to=INT64.dtype), _columns(rois, 1, 5)
    area = op.ReduceProd(op.Sub(_columns(boxes, 2, 4), _columns(boxes, 0, 2)), _ints(1), keepdims=0)
    scale = op.Add(op.Div(op.Sqrt(area), _float(finest_scale)), _float(1e-6))
    left = op.GreaterOrEqual(images, _int(0))
    order, pooled = [], []
    for level in reversed(range(len(features))):
        here = op.And(left, op.GreaterOrEqual(scale, _float(2**level))) if level else left
        left = op.Xor(left, here)
        order.append(_nonzero(here))
        pooled.append(
            op.RoiAlign(
                features[level],
                op.Gather(boxes, order[-1]),
                op.Gather(images, order[-1]),
                coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
                output_height=height,
                output_width=width,
                sampling_ratio=max(sampling_ratio, 0),
                spatial_scale=scales[level],
            )
        )
    rows = op.Concat(*order, axis=0)
    places = op.ScatterElements(
        op.Expand(_int(-1), _ints(rois.shape[0])), rows, op.Range(_int(0), op.Size(rows), _int(1))
    )
    zeros = op.Expand(_float(0), _ints(1, features[0].shape[1], height, width))
    return op.Gather(op.Concat(*pooled, zeros, axis=0), places)


def multiclass_nms(
    boxes: Value,
    scores: Value,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    method: int,
    sigma: float,
    min_score: float,
    top_k: int | None,
) -> tuple[Value, Value, Value, Value]:
    """Within an image a candidate is known by its place in the flattened scores, and -inf marks a dropped one."""
    if METHODS[method] == "naive":
        raise ValueError("multiclass_nms has no ONNX form for method='naive'")
    batch, count, classes = scores.shape
    boxes = op.Expand(op.Reshape(boxes, _ints(batch, count, -1, 4)), _ints(batch, count, classes, 4))
    finite = op.Equal(op.ReduceSum(op.Mul(boxes, _float(0)), _ints(3), keepdims=0), _float(0))
    scores = op.Where(op.And(finite, op.Greater(scores, _float(score_threshold))), scores, _float(-math.inf))
    if top_k is not None and top_k < count:
        best, rows = op.TopK(scores, _ints(top_k), axis=1)
        scores = op.ScatterElements(op.Expand(_float(-math.inf), _ints(batch, count, classes)), rows, best, axis=1)
    if METHODS[method] == "hard":
        scores = _hard_nms(boxes, scores, iou_threshold, max_detections)
    # Spare candidates, all dropped, leave something to pick when there are too few.
    boxes = op.Pad(op.Reshape(boxes, _ints(batch, -1, 4)), _ints(0, 0, 0, 0, max_detections, 0))
    scores = op.Pad(op.Reshape(scores, _ints(batch, -1)), _ints(0, 0, 0, max_detections), _float(-math.inf))
    if METHODS[method] == "hard":
        scores, places = op.TopK(scores, _ints(max_detections))
    else:
        settings = (
            _float(iou_threshold),
            _float(sigma),
            _float(min_score),
            op.Cast(_int(METHODS[method] == "gaussian"), to=BOOL.dtype),
        )
        picks = [
            _soft_nms(op.Gather(boxes, _int(i)), op.Gather(scores, _int(i)), classes, max_detections, settings)
            for i in range(batch)
        ]
        scores, places = (
            op.Reshape(op.Concat(*column, axis=0), _ints(batch, -1)) for column in zip(*picks, strict=True)
        )
    kept = op.Greater(scores, _float(-math.inf))
    boxes = op.GatherND(boxes, op.Unsqueeze(places, _ints(2)), batch_dims=1)
    return (
        op.Where(op.Unsqueeze(kept, _ints(2)), boxes, _float(0)),
        op.Where(kept, scores, _float(0)),
        op.Where(kept, op.Mod(places, _int(classes)), _int(-1)),
        op.ReduceSum(op.Cast(kept, to=INT64.dtype), _ints(1), keepdims=0),
    )


def _hard_nms(boxes: Value, scores: Value, iou_threshold: float, limit: int) -> Value:
    """`scores[B, N, C]` with the suppressed dropped. ONNX's classes share their boxes, so each of ours is an image."""
    by_class = op.Transpose(scores, perm=[0, 2, 1])
    groups = op.Unsqueeze(op.Flatten(by_class, axis=2), _ints(1))
    corners = op.Reshape(op.Flatten(op.Transpose(boxes, perm=[0, 2, 1, 3]), axis=2), _ints(0, -1, 4))
    kept = op.NonMaxSuppression(corners, groups, _ints(limit), _float(iou_threshold), _float(-math.inf))
    groups = op.ScatterND(op.Expand(_float(-math.inf), op.Shape(groups)), kept, op.GatherND(groups, kept))
    return op.Transpose(op.Reshape(groups, op.Shape(by_class)), perm=[0, 2, 1])


def _soft_nms(boxes: Value, scores: Value, classes: int, limit: int, settings: Sequence[Value]) -> tuple[Value, Value]:
    """One image's picked scores and their places. No score ever rises, so one loop serves all classes."""
    places = op.Concat(_nonzero(op.Greater(scores, _float(-math.inf))), _ints(-1), axis=0)  # never empty
    low, high = op.Split(op.Transpose(op.Gather(boxes, places)), num_outputs=2)
    picked, picks = decay_loop(
        low, high, op.Gather(scores, places), op.Mod(places, _int(classes)), _int(limit), *settings
    )
    return picked, op.Gather(places, picks)


def _nonzero(mask: Value) -> Value:
    return op.Squeeze(op.NonZero(mask), _ints(0))


def _columns(rows: Value, start: int, stop: int) -> Value:
    return op.Slice(rows, _ints(start), _ints(stop), _ints(1))


def _int(value: int) -> Value:
    return op.Constant(value_int=int(value))


def _ints(*values: int) -> Value:
    return op.Constant(value_ints=[int(value) for value in values])


def _float(value: float) -> Value:
    return op.Constant(value_float=float(value))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.fastdet.upsample_concat.default: upsample_concat,
    torch.ops.fastdet.multiscale_roi_align.default: multiscale_roi_align,
    torch.ops.fastdet.multiclass_nms.default: multiclass_nms,
}
