"""Soft-NMS in ONNX Script, a language that only looks like Python: it is compiled, and never run."""

import math

from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op


@script(default_opset=op)
def decay_loop(
    low: FLOAT[2, None],
    high: FLOAT[2, None],
    scores: FLOAT[None],
    labels: INT64[None],
    limit: INT64,
    iou_threshold: FLOAT,
    sigma: FLOAT,
    min_score: FLOAT,
    gaussian: BOOL,
) -> tuple[FLOAT[None], INT64[None]]:
    """Compiled to an ONNX Loop. `low` and `high` are the boxes' corners, `[2, N]`."""
    dropped = op.Constant(value_floats=[-math.inf])
    areas = op.ReduceProd(high - low, [0], keepdims=0)
    scores = op.Where(scores >= min_score, scores, dropped)
    picked = op.Expand(dropped, op.Unsqueeze(limit, [0]))
    picks = op.Expand(limit, op.Unsqueeze(limit, [0]))
    for step in range(limit):
        best = op.ArgMax(scores)
        picked = op.ScatterElements(picked, op.Unsqueeze(step, [0]), op.Gather(scores, best))
        picks = op.ScatterElements(picks, op.Unsqueeze(step, [0]), best)
        sides = op.Min(high, op.Gather(high, best, axis=1)) - op.Max(low, op.Gather(low, best, axis=1))
        shared = op.ReduceProd(op.Relu(sides), [0], keepdims=0)
        iou = shared / (areas + op.Gather(areas, best) - shared)
        factors = op.Where(gaussian, op.Exp(-(iou * iou) / sigma), op.Where(iou >= iou_threshold, 1.0 - iou, 1.0))
        scores = op.Where((shared > 0.0) & (labels == op.Gather(labels, best)), scores * factors, scores)
        scores = op.ScatterElements(op.Where(scores >= min_score, scores, dropped), best, dropped)
    return picked, picks
