"""One detector against its baseline: checked on every batch, then timed in turns."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from baselines.detectors import baseline_of
from fastdet.models import Candidates, Detector
from harness.case import LAYOUTS
from harness.checks import Found, Tolerance, check_same_detections, unpad
from harness.memory import MIB, graph_bytes, track
from harness.timing import Call, Timing, interleave, wall_clock

Batch = Sequence[Tensor]
SIDES = ("", "baseline_")  # as they prefix the keys of a row
SAME_INPUT = Tolerance(score=1e-4, iou=0.999, share=0.97)


@dataclass(frozen=True)
class Checked:
    """What the first pass over a batch showed."""

    candidates: Candidates
    detections: int
    agreement: float


class Race:
    def __init__(self, model: Detector, dtype: torch.dtype, sample: Batch) -> None:
        self.device, self.config = model.device, model.config
        self.tolerance = Tolerance.of(self.device, dtype)
        self.fast = model.optimize(dtype)
        self.layout = _best_layout(model, dtype, sample)
        self.baseline, theirs = track(lambda: baseline_of(model, dtype, LAYOUTS[self.layout]), self.device)
        ours = track(lambda: model.optimize(dtype, tune=False), self.device)[1]  # without the trials' workspaces
        self.weight_bytes = ours.kept_bytes, theirs.kept_bytes

    def run(self, batches: Sequence[Batch], seconds: float) -> dict[str, Any]:
        held = graph_bytes(self.device)
        checked = [self.check(batch) for batch in batches]  # which warms both sides up
        pooled = max(0, graph_bytes(self.device) - held), 0
        sides = self._predict, self.baseline.predict
        largest = max(batches, key=lambda batch: prod(self.fast.input_size(*batch[0].shape[1:])))
        peaks = [track(partial(side, largest), self.device)[1].peak_bytes for side in sides]
        calls = {side: _cycling(predict, batches) for side, predict in enumerate(sides)}
        whole = interleave(calls, wall_clock(self.device), seconds, turn=0)
        post = self._time_postprocessing([each.candidates for each in checked], seconds / 20)
        images = len(batches) * len(batches[0])
        scores = [each.candidates.logits.float().softmax(2)[..., 1:] for each in checked]
        row: dict[str, Any] = {
            "candidates": round(sum(int((each > self.config.score_threshold).sum()) for each in scores) / images),
            "detections": round(sum(each.detections for each in checked) / images),
            "agreement": min(each.agreement for each in checked),
            "calls": whole[0].calls,
            "form": str(self.fast.form),
            "trials": list(map(str, self.fast.trials)),
            "baseline_layout": self.layout,
        }
        for side, prefix in enumerate(SIDES):
            figures = {
                "fps": len(batches[0]) * 1e3 / whole[side].mean_ms,
                "median_ms": whole[side].median_ms,
                "p95_ms": whole[side].p95_ms,
                "network_ms": whole[side].median_ms - post[side].median_ms,
                "postprocess_ms": post[side].median_ms,
                "peak_mib": (self.weight_bytes[side] + pooled[side] + peaks[side]) / MIB,
            }
            row |= {prefix + key: value for key, value in figures.items()}
        return row | {"speedup": row["fps"] / row["baseline_fps"]}

    def check(self, batch: Batch) -> Checked:
        """Raises `Mismatch` unless both sides agree from the pixels on, and more strictly from the same logits on."""
        ours, candidates = self._predict(batch), self.baseline.network(batch)
        theirs = self.baseline.finish(candidates, batch)
        agreement = check_same_detections(ours, theirs, self.tolerance)
        suppressed = unpad(*self.fast.postprocess(candidates))
        check_same_detections(suppressed, self.baseline.postprocess(candidates), SAME_INPUT)
        detections = sum(len(found["scores"]) for found in ours)
        return Checked(candidates, detections, agreement)

    def _predict(self, batch: Batch) -> list[Found]:
        return self.fast.predict(batch, batch_size=len(batch))

    def _time_postprocessing(self, inputs: Sequence[Candidates], seconds: float) -> dict[int, Timing]:
        ours = [_as_graph(partial(self.fast.postprocess, candidates), self.device) for candidates in inputs]
        calls = {0: _cycling(lambda call: call(), ours), 1: _cycling(self.baseline.postprocess, inputs)}
        return interleave(calls, wall_clock(self.device), seconds, turn=0)


def _best_layout(model: Detector, dtype: torch.dtype, sample: Batch) -> str:
    """The baseline's. A GPU times both; on a CPU channels_last wins, as ops.py shows for whole detectors."""
    if model.device.type == "cpu":
        return "channels_last"
    calls = {name: partial(baseline_of(model, dtype, layout).predict, sample) for name, layout in LAYOUTS.items()}
    for call in calls.values():
        call()
    timings = interleave(calls, wall_clock(model.device), seconds=0, turn=0)
    return min(timings, key=lambda name: timings[name].median_ms)


def _cycling(function: Callable[[Any], Any], inputs: Sequence[Any]) -> Call:
    cycle = itertools.cycle(inputs)
    return lambda: function(next(cycle))


def _as_graph(call: Call, device: torch.device) -> Call:
    """On a GPU a part of the detector is timed as it runs in the whole: inside a CUDA graph."""
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
