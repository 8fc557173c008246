"""`--verify`: runs a call on both fastdet and the original, times them and compares their results."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fastdet.patching.coverage import Uncovered
from fastdet.patching.usage import Ledger, Row

# The side that is running. Routed calls inside it stay on that side, and are not counted.
side: ContextVar[str | None] = ContextVar("side", default=None)


class SharedContext:
    """An autograd context for both sides of a backward pass. Checkpointing lets saved tensors be read only once."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.saved_tensors = ctx, ctx.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def verify(
    name: str, ledger: Ledger, tensors: Sequence[Tensor], ours: Callable[[], Any], original: Callable[[], Any]
) -> Any:
    """The original's result, or the `Uncovered` that `ours` returns. Ours runs first, since it alters no argument."""
    devices = list({tensor.device for tensor in tensors if tensor.is_cuda})
    try:
        with _without_effects(devices):
            found, our_seconds = _timed("fastdet", ours, devices)
    except Exception as error:
        ledger.add(Row(name, "differed", f"fastdet raised {type(error).__name__}", 1))
        return Uncovered("fastdet raised an error")
    if isinstance(found, Uncovered):
        return found
    try:
        expected, their_seconds = _timed("original", original, devices)
    except (NotImplementedError, ModuleNotFoundError):  # as with mmcv-lite, where the program depends on the patch
        ledger.add(Row(name, "fastdet", "the original cannot run here", 1))
        # Once more, because the original may have overwritten what ours had left in an autograd context.
        return _timed("fastdet", ours, devices)[0]
    except Exception as error:
        if not type(error).__name__.startswith("_"):  # activation checkpointing ends its second pass by raising
            ledger.add(Row(name, "differed", f"only the original raised {type(error).__name__}", 1))
        raise
    differences = list(_differences(found, expected))
    largest = max((each for each in differences if not isinstance(each, str)), default=0.0)
    ledger.add(Row(name, "compared", "", 1, our_seconds, their_seconds, largest))
    for mismatch in {each for each in differences if isinstance(each, str)}:
        ledger.add(Row(name, "differed", mismatch, 1))
    return expected


@contextlib.contextmanager
def _without_effects(devices: list[torch.device]) -> Iterator[None]:
    """Leaves the random generators alone, and hides saved tensors from checkpointing, which counts them."""
    with torch.random.fork_rng(devices), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def _timed(which: str, function: Callable[[], Any], devices: list[torch.device]) -> tuple[Any, float]:
    def now() -> float:
        for device in devices:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    token, start = side.set(which), now()
    try:
        return function(), now() - start
    finally:
        side.reset(token)


def _differences(found: Any, expected: Any) -> Iterator[float | str]:
    """The largest absolute difference for each pair of float tensors, and a phrase for any other mismatch."""
    if isinstance(found, Mapping) and isinstance(expected, Mapping) and found.keys() == expected.keys():
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple) and len(found) == len(expected):
        for pair in zip(found, expected, strict=True):
            yield from _differences(*pair)
    elif type(found) is not type(expected) or isinstance(found, list | tuple | Mapping):
        yield "the results have another structure"
    elif hasattr(found, "dtype"):  # a tensor or a NumPy array
        yield _difference(torch.as_tensor(found).detach(), torch.as_tensor(expected).detach())
    elif found != expected:
        yield "the results are not equal"


def _difference(found: Tensor, expected: Tensor) -> float | str:
    if found.shape != expected.shape:
        return "the results have another shape, as when a box at the threshold is kept by one side only"
    if found.dtype != expected.dtype or found.device != expected.device:
        return "the results have another dtype or device"
    if not found.is_floating_point():
        return 0.0 if found.equal(expected) else "the results have other indices or labels, as when scores tie"
    same = (found == expected) | (found.isnan() & expected.isnan())
    gaps = (found - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return gaps.max().item() if gaps.numel() else 0.0
