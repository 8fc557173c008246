"""RoIAlign and upsample_concat in standard ONNX."""

import math
from collections.abc import Sequence

from fastdet.ops._onnx.graph import FLOAT, INT64, Graph, Value, columns, finite_rows, nonzero, vector


def upsample_concat(op: Graph, tensors: Sequence[Value], height: Value, width: Value, align_corners: bool) -> Value:
    mode = "align_corners" if align_corners else "half_pixel"
    is_static = isinstance(height, int) and isinstance(width, int)

    def resized(x: Value) -> Value:
        if is_static and tuple(x.shape[2:]) == (height, width):
            return x
        sizes = op.Concat(op.Shape(x, end=2), vector(op, height, width), axis=0)
        return op.Resize(x, None, None, sizes, mode="linear", coordinate_transformation_mode=mode)

    return op.Concat(*map(resized, tensors), axis=1)


def roi_align(
    op: Graph, input: Value, rois: Value, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> Value:
    """Padding, non-finite boxes and others that pool no sample are moved off the map, where ONNX's op gives zeros."""
    if not (isinstance(height, int) and isinstance(width, int)):
        raise ValueError("in ONNX, the output_size of roi_align cannot depend on the inputs")
    images, boxes = op.Cast(columns(op, rois, 0, 1), to=FLOAT), columns(op, rois, 1, 5)
    finite, padding = op.Unsqueeze(finite_rows(op, rois, 1), [1]), op.Equal(images, -1.0)
    sampled = op.And(finite, op.Not(padding))
    if aligned and sampling_ratio <= 0:
        upright = op.Less(columns(op, boxes, 0, 2), columns(op, boxes, 2, 4))
        sampled = op.And(sampled, op.And(columns(op, upright, 0, 1), columns(op, upright, 1, 2)))
    pooled = op.RoiAlign(
        op.CastLike(input, rois),
        op.Where(sampled, boxes, op.CastLike(-4 / scale, rois)),
        op.Cast(op.Squeeze(op.Where(sampled, images, 0.0), [1]), to=INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(scale),
    )
    faults = op.Unsqueeze(op.Where(op.Or(finite, padding), 0.0, math.nan), [2, 3])
    return op.CastLike(op.Add(pooled, op.CastLike(faults, rois)), input)


def multiscale_roi_align(
    op: Graph,
    features: Sequence[Value],
    rois: Value,
    scales: Sequence[float],
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
    finest_scale: float,
) -> Value:
    """One RoiAlign for each level's RoIs, then a Gather that restores their order."""
    area = op.ReduceProd(op.Sub(columns(op, rois, 3, 5), columns(op, rois, 1, 3)), [1], keepdims=0)
    size = op.Add(op.Div(op.Sqrt(area), float(finest_scale)), 1e-6)
    levels = op.Expand(0, op.Shape(area))
    for level in range(1, len(features)):
        levels = op.Where(op.GreaterOrEqual(size, 2.0**level), level, levels)
    members = [nonzero(op, op.Equal(levels, level)) for level in range(len(features))]
    pooled = [
        roi_align(op, feature, op.Gather(rois, rows), scale, height, width, sampling_ratio, aligned)
        for feature, rows, scale in zip(features, members, scales, strict=True)
    ]
    order = op.Concat(*members, axis=0)
    return op.Gather(op.Concat(*pooled, axis=0), op.ScatterElements(order, order, op.Range(0, op.Size(order), 1)))
