"""Memory that a call takes from PyTorch's allocator, beyond what was live before it."""

import gc
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
MIB = 1 << 20


@dataclass(frozen=True)
class Usage:
    peak_bytes: int
    kept_bytes: int  # still allocated when the call returned


def track(call: Callable[[], Result], device: torch.device) -> tuple[Result, Usage]:
    """The result of `call`, and the memory it used on `device`."""
    gc.collect()  # older garbage that was freed during the call would make its usage look smaller
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        result = call()
        return result, Usage(
            torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before
        )
    # The CPU allocator keeps no statistics, but it tells the profiler of every allocation and release.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or else it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return result, Usage(max(levels), levels[-1])


def graph_bytes(device: torch.device) -> int:
    """What CUDA graphs hold for their intermediate tensors. A replay allocates none, so `track` does not see them."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()  # which releases the pools of graphs that are gone
    pooled = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def peak_after_warm_up(
    call: Callable[[], Any], device: torch.device, set_up: Callable[[], Any] | None = None
) -> tuple[Any, int]:
    """The output and the memory of a second call, which holds no workspace of a compiler or of cuDNN's search.

    `set_up` replaces the first call, and gives the output. What it keeps, such as weights, is added.
    """
    before, kept = graph_bytes(device), 0
    if set_up:
        output, first = track(lambda: (set_up(), gc.collect())[0], device)
        kept = first.kept_bytes
    else:
        output = call()
    return output, track(call, device)[1].peak_bytes + kept + max(0, graph_bytes(device) - before)


def saved_bytes(forward: Callable[[], Any], weights: Iterable[Tensor]) -> int:
    """Bytes that autograd keeps for the backward of `forward`, counting each storage once and `weights` not at all."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    excluded = {weight.untyped_storage().data_ptr() for weight in weights}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in excluded)
