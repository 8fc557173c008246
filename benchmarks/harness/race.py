"""One detector against its baseline: checked on every batch, then timed in turns."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baselines.detectors import baseline_of
from fastdet.models import Candidates, Detector
from harness.checks import Found, Tolerance, check_same_detections, unpad
from harness.memory import MIB, track
from harness.timing import Call, Timing, interleave, wall_clock

Batch = Sequence[Tensor]
SIDES = ("", "baseline_")  # as they prefix the keys of a row
SAME_INPUT = Tolerance(score=1e-4, iou=0.999, share=0.97)


@dataclass(frozen=True)
class Checked:
    """What the first pass over a batch showed. Pairs are fastdet's, then the baseline's."""

    candidates: Candidates
    detections: int
    agreement: float
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int]


class Race:
    def __init__(self, model: Detector, dtype: torch.dtype) -> None:
        self.device, self.config = model.device, model.config
        self.tolerance = Tolerance.of(self.device, dtype)
        self.fast, ours = track(lambda: model.optimize(dtype), self.device)
        self.baseline, theirs = track(lambda: baseline_of(model, dtype), self.device)
        self.weight_bytes = ours.kept_bytes, theirs.kept_bytes

    def run(self, batches: Sequence[Batch], seconds: float) -> dict[str, Any]:
        checked = [self.check(batch) for batch in batches]
        whole = self._time_whole(batches, checked, seconds)
        post = self._time_postprocessing([each.candidates for each in checked], seconds / 20)
        images = len(batches) * len(batches[0])
        scores = [each.candidates.logits.float().softmax(2)[..., 1:] for each in checked]
        row: dict[str, Any] = {
            "candidates": round(sum(int((each > self.config.score_threshold).sum()) for each in scores) / images),
            "detections": round(sum(each.detections for each in checked) / images),
            "agreement": min(each.agreement for each in checked),
            "calls": whole[0].calls,
        }
        for side, prefix in enumerate(SIDES):
            figures = {
                "fps": len(batches[0]) * 1e3 / whole[side].mean_ms,
                "median_ms": whole[side].median_ms,
                "p95_ms": whole[side].p95_ms,
                "network_ms": whole[side].median_ms - post[side].median_ms,
                "postprocess_ms": post[side].median_ms,
                "peak_mib": (self.weight_bytes[side] + max(each.peak_bytes[side] for each in checked)) / MIB,
            }
            row |= {prefix + key: value for key, value in figures.items()}
        return row | {"speedup": row["fps"] / row["baseline_fps"]}

    def check(self, batch: Batch) -> Checked:
        """Raises `Mismatch` unless both sides agree from the pixels on, and more strictly from the same logits on."""

        def run_baseline() -> tuple[Candidates, list[Found]]:
            candidates = self.baseline.network(batch)
            return candidates, self.baseline.finish(candidates, batch)

        (ours, our_seconds), our_usage = track(partial(_timed, partial(self._predict, batch)), self.device)
        ((candidates, theirs), their_seconds), their_usage = track(partial(_timed, run_baseline), self.device)
        agreement = check_same_detections(ours, theirs, self.tolerance)
        suppressed = unpad(*self.fast.postprocess(candidates))
        check_same_detections(suppressed, self.baseline.postprocess(candidates), SAME_INPUT)
        detections = sum(len(found["scores"]) for found in ours)
        peaks = our_usage.peak_bytes, their_usage.peak_bytes
        return Checked(candidates, detections, agreement, (our_seconds, their_seconds), peaks)

    def _predict(self, batch: Batch) -> list[Found]:
        return self.fast.predict(batch, batch_size=len(batch))

    def _time_whole(self, batches: Sequence[Batch], checked: Sequence[Checked], seconds: float) -> dict[int, Timing]:
        round_seconds = min(sum(each.seconds) for each in checked)
        if self.device.type == "cpu" and round_seconds > max(2 * seconds, 30):
            # A second pass would break the budget, and beside a pass this long the first one's set-up is nothing.
            return {side: Timing.of([each.seconds[side] for each in checked]) for side in range(2)}
        calls = {0: _cycling(self._predict, batches), 1: _cycling(self.baseline.predict, batches)}
        rounds = 3 if round_seconds < seconds else 1
        return interleave(calls, wall_clock(self.device), seconds, min_rounds=rounds, turn=0)

    def _time_postprocessing(self, inputs: Sequence[Candidates], seconds: float) -> dict[int, Timing]:
        ours = [_as_graph(partial(self.fast.postprocess, candidates), self.device) for candidates in inputs]
        calls = {0: _cycling(lambda call: call(), ours), 1: _cycling(self.baseline.postprocess, inputs)}
        return interleave(calls, wall_clock(self.device), seconds, min_rounds=3, turn=0)


def _cycling(function: Callable[[Any], Any], inputs: Sequence[Any]) -> Call:
    cycle = itertools.cycle(inputs)
    return lambda: function(next(cycle))


def _timed(call: Call) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _as_graph(call: Call, device: torch.device) -> Call:
    """On a GPU a part of the detector is timed as it runs in the whole: inside a CUDA graph."""
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
