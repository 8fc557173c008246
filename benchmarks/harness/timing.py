"""Interleaved timing: contenders take turns, so that a drifting clock speed or a noisy neighbour slows them alike."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

Call = Callable[[], Any]
Timed = TypeVar("Timed")

TURN_SECONDS = 0.02
RATIO_CALLS, P95_CALLS = 5, 20  # the fewest that each figure may rest on
CACHE_BYTES = 256 << 20  # more than any processor's last-level cache
FLUSH_KERNEL = "FillFunctor<short>"  # in the profiler's name for `flush_cache`


def wall_seconds(call: Call, device: torch.device, cold: bool = False) -> float:
    """From the call until the device has finished its work. With `cold`, a GPU starts from a flushed cache."""
    finish: Call = torch.cuda.current_stream().synchronize if device.type == "cuda" else lambda: None
    if cold and device.type == "cuda":
        flush_cache()
    finish()
    start = time.perf_counter()
    call()
    finish()
    return time.perf_counter() - start


def event_ms(call: Call) -> float:
    """A GPU's time for a call with no wait. A first call keeps the GPU busy while the timed one is launched."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def flush_cache() -> None:
    _cache_filler().fill_(1)


def interleave(
    contenders: Sequence[Timed],
    clock: Callable[[Timed], float],
    seconds: float,
    *,
    min_rounds: int = 1,
    min_calls: int = RATIO_CALLS,
    turn: float = TURN_SECONDS,
) -> list[dict[str, float]]:
    """Times warmed-up `contenders` in rounds: at least `min_rounds`, and then as many as fit in `seconds`.

    In its turn a contender is called until `turn` seconds have passed, so quick ones get many samples. Slow ones then
    go on until they have `min_calls`.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    order = list(range(len(contenders)))

    def take_turns(indices: Sequence[int]) -> None:
        for index in indices:
            end = time.perf_counter() + turn
            samples[index].append(clock(contenders[index]))
            while time.perf_counter() < end:
                samples[index].append(clock(contenders[index]))
        order.reverse()  # nobody always inherits the same neighbour's cache and heap

    start, rounds = time.perf_counter(), 0
    while order and (rounds < min_rounds or (time.perf_counter() - start) * (rounds + 1) / rounds <= seconds):
        take_turns(order)
        rounds += 1
    while wanting := [index for index in order if len(samples[index]) < min_calls]:
        take_turns(wanting)
    return [summarize(seconds) for seconds in samples]


def summarize(seconds: Sequence[float]) -> dict[str, float]:
    """The figures of one contender's calls. `spread` is half the interquartile range, as a share of the median."""
    ms = np.asarray(seconds) * 1e3
    median, q1, q3, p95 = np.percentile(ms, [50, 25, 75, 95]).tolist()
    figures = {"median_ms": median, "spread": (q3 - q1) / 2 / median, "mean_ms": float(ms.mean()), "calls": len(ms)}
    return figures | ({"p95_ms": p95} if len(ms) >= P95_CALLS else {})


@functools.cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(CACHE_BYTES // 2, dtype=torch.int16, device="cuda")
