"""Interleaved timing: contenders take turns, so that a drifting clock speed or a noisy neighbour slows them alike."""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

Call = Callable[[], Any]
Clock = Callable[[Call], float]
Key = TypeVar("Key", bound=Hashable)

TURN_SECONDS = 0.02
RATIO_CALLS, P95_CALLS = 5, 20  # the fewest that each figure may rest on
CACHE_BYTES = 256 << 20  # more than any processor's last-level cache


@dataclass(frozen=True)
class Timing:
    """The distribution of one contender's calls, in milliseconds."""

    median_ms: float
    q1_ms: float
    q3_ms: float
    p95_ms: float | None
    mean_ms: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        ms = np.asarray(seconds) * 1e3
        median, q1, q3, p95 = np.percentile(ms, [50, 25, 75, 95]).tolist()
        return cls(median, q1, q3, p95 if len(ms) >= P95_CALLS else None, float(ms.mean()), len(ms))


def wall_clock(device: torch.device) -> Clock:
    """Seconds from the call until the device has finished its work."""

    def clock(call: Call) -> float:
        _synchronize(device)
        start = time.perf_counter()
        call()
        _synchronize(device)
        return time.perf_counter() - start

    return clock


def device_clock(device: torch.device) -> Clock:
    """On a GPU, seconds between events around the call, starting from a flushed cache. On a CPU, the wall clock."""
    if device.type != "cuda":
        return wall_clock(device)

    def clock(call: Call) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _cache_filler(device).zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return clock


def interleave(
    calls: Mapping[Key, Call],
    clock: Clock,
    seconds: float,
    *,
    min_rounds: int = 1,
    min_calls: int = RATIO_CALLS,
    turn: float = TURN_SECONDS,
) -> dict[Key, Timing]:
    """Time warmed-up `calls` in rounds: at least `min_rounds`, and then as many as fit in `seconds`.

    In its turn a contender is called until `turn` seconds have passed, so quick ones get many samples. Slow ones then
    go on until they have `min_calls`.
    """
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    order = list(calls)
    start = time.perf_counter()
    rounds = 0
    while rounds < max(min_rounds, 1) or (time.perf_counter() - start) * (rounds + 1) / rounds <= seconds:
        for key in order:
            samples[key] += _take_turn(calls[key], clock, turn)
        order.reverse()  # nobody always inherits the same neighbour's cache and heap
        rounds += 1
    while wanting := [key for key in order if len(samples[key]) < min_calls]:
        for key in wanting:
            samples[key] += _take_turn(calls[key], clock, turn)
        order.reverse()
    return {key: Timing.of(values) for key, values in samples.items()}


def _take_turn(call: Call, clock: Clock, turn: float) -> list[float]:
    end = time.perf_counter() + turn
    samples = [clock(call)]
    while time.perf_counter() < end:
        samples.append(clock(call))
    return samples


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _cache_filler(device: torch.device) -> torch.Tensor:
    return torch.empty(CACHE_BYTES, dtype=torch.uint8, device=device)
