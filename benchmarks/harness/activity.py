"""What a call asks of a GPU: the time for which it is busy, the launches outside CUDA graphs, and the host's waits."""

import functools
from typing import Any
from unittest import mock

import torch
from torch.autograd import DeviceType

from harness.timing import FLUSH_KERNEL, Call, event_ms, flush_cache


def gpu_activity(call: Call, calls: int, cold: bool) -> dict[str, float]:
    """The figures of one call, from the mean of `calls`. Uploads take device time, but do not count as launches.

    The profiler slows a graph down, so replays are held back from it and then timed by themselves. The rest of the call
    meanwhile reads what the last real replay left.
    """
    graphs: list[torch.cuda.CUDAGraph] = []

    def repeat() -> None:
        for _ in range(calls):
            if cold:
                flush_cache()
            call()

    def replay() -> None:
        for graph in graphs:
            graph.replay()

    own_waits = _profilers_waits()
    call()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph)):
        on_device, waits = _trace(repeat)
    on_device = [event for event in on_device if FLUSH_KERNEL not in event.name()]
    graph_ms = event_ms(replay) if graphs else 0
    return {
        "device_ms": (sum(event.duration_ns() for event in on_device) / 1e6 + graph_ms) / calls,
        "launches": sum("Memcpy HtoD" not in event.name() for event in on_device) / calls,
        "waits": (waits - own_waits) / calls,
    }


def _trace(call: Call) -> tuple[list[Any], int]:
    """The kernels, copies and fills that ran, and the number of CUDA's synchronising calls."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    assert profile.profiler is not None
    events = profile.profiler.kineto_results.events()
    waits = sum(event.name().startswith("cu") and "Synchronize" in event.name() for event in events)
    return [event for event in events if event.device_type() == DeviceType.CUDA], waits


@functools.cache
def _profilers_waits() -> int:
    _trace(flush_cache)  # the first trace of a process may miss its first kernel
    on_device, waits = _trace(flush_cache)
    if [FLUSH_KERNEL in event.name() for event in on_device] != [True]:
        raise RuntimeError(f"for one fill, the profiler reports {[event.name() for event in on_device]}")
    return waits
