"""Soft-NMS in ONNX Script, a language that only looks like Python: it is compiled, and never run."""

import functools
import math
from typing import Any

import onnxscript
from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript.values import Opset


@functools.cache
def decay_loop_for(opset: int) -> Any:
    """The compiled function, which must have the opset of the model around it."""
    if opset < 18:
        raise ValueError(f"soft_nms needs opset_version=18 or more, got {opset}")
    op = getattr(onnxscript, f"opset{opset}")

    @script(Opset("fastdet", 1), default_opset=op)
    def decay_loop(
        low: FLOAT[2, None, None],
        high: FLOAT[2, None, None],
        scores: FLOAT[None, None],
        labels: INT64[None, None],
        limit: INT64[1],
        iou_threshold: FLOAT,
        sigma: FLOAT,
        min_score: FLOAT,
        offset: FLOAT,
        gaussian: BOOL,
        linear: BOOL,
    ) -> tuple[FLOAT[None, None], INT64[None, None]]:
        """An ONNX Loop, each turn of which picks once in each of `L` lists. The boxes' corners are `[2, L, N]`."""
        dropped = op.Constant(value_float=-math.inf)
        lists = op.Shape(scores, end=1)
        areas = op.ReduceProd(high - low + offset, [0], keepdims=0)
        scores = op.Where(scores >= min_score, scores, dropped)
        picked = op.Expand(dropped, op.Concat(lists, limit, axis=0))
        picks = op.Expand(op.Constant(value_int=0), op.Shape(picked))
        step = op.Expand(op.Constant(value_int=0), op.Concat(lists, [1], axis=0))
        goes_on = (op.ReduceMax(scores, keepdims=0) > dropped) & (op.Squeeze(limit) > 0)
        while goes_on:
            best = op.ArgMax(scores, axis=1)
            picked = op.ScatterElements(picked, step, op.GatherElements(scores, best, axis=1), axis=1)
            picks = op.ScatterElements(picks, step, best, axis=1)
            corner = op.Expand(best, [2, 1, 1])
            sides = op.Min(high, op.GatherElements(high, corner, axis=2)) - op.Max(
                low, op.GatherElements(low, corner, axis=2)
            )
            shared = op.ReduceProd(op.Relu(sides + offset), [0], keepdims=0)
            ratio = shared / (op.GatherElements(areas, best, axis=1) + areas - shared)
            iou = op.Where(ratio > 0.0, ratio, 0.0)
            steep = op.Where(iou >= iou_threshold, op.Where(linear, 1.0 - iou, 0.0), 1.0)
            factors = op.Where(gaussian, op.Exp(-(iou * iou) / sigma), steep)
            scores = op.Where(labels == op.GatherElements(labels, best, axis=1), scores * factors, scores)
            scores = op.Where(scores >= min_score, scores, dropped)
            scores = op.ScatterElements(scores, best, op.Expand(dropped, op.Shape(best)), axis=1)
            step = step + 1
            goes_on = (op.ReduceMax(scores, keepdims=0) > dropped) & (
                op.ReduceMax(step, keepdims=0) < op.Squeeze(limit)
            )
        return picked, picks

    return decay_loop
