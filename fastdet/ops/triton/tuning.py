"""Chooses a kernel's tile sizes by timing them on the user's GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from fastdet.ops.private_torch import keep_gpu_busy

Tile = dict[str, int]

_TIMED_CALLS = 10
_SPIN_CYCLES = 2_000_000  # about a millisecond, in which the host queues the timed calls
_OPTIONS = ("num_warps", "num_stages")


class Tuned:
    """A kernel under `triton.autotune`, which keeps its choices on disk. All `tiles` must give the same bits.

    The first tile runs where timing is impossible: in the interpreter, and for a new key during a graph capture.

    Args:
        kernel: A jitted function. Its last run-time argument is `size_class`, which only the autotuner reads.
        tiles: Its tile sizes, with `num_warps` and `num_stages`.
        updates: The arguments that it both reads and writes.
    """

    def __init__(self, kernel: Any, tiles: Sequence[Tile], updates: Sequence[str] = ()) -> None:
        self.kernel, self.tiles = kernel, tiles
        constants = (
            [parameter.name for parameter in kernel.params if parameter.is_constexpr] if _compiles(kernel) else []
        )
        self._key = [name for name in constants if name not in tiles[0]]
        self._tuner = triton.autotune(
            [_config(tile) for tile in tiles],
            [*self._key, "size_class"],
            restore_value=list(updates),
            do_bench=_milliseconds,
            cache_results=True,
        )(kernel)
        self._tuned: set[tuple[Any, ...]] = set()
        self._lock = threading.Lock()  # the autotuner keeps a call's arguments in itself

    def __call__(self, grid: Callable[[Tile], tuple[int, ...]], *arguments: Any, pixels: int, **constants: Any) -> None:
        """Launches on the device of the first argument. Maps within a factor of two in `pixels` share a choice."""
        first, size_class = arguments[0], pixels.bit_length()
        key = (size_class, *(getattr(each, "dtype", None) for each in arguments), *map(constants.get, self._key))
        with torch.cuda.device_of(first):
            can_time = first.is_cuda and _compiles(self.kernel) and not torch.cuda.is_current_stream_capturing()
            if key not in self._tuned and not can_time:
                self.kernel[grid](*arguments, size_class, **constants, **self.tiles[0])
                return
            with self._lock:
                self._tuner[grid](*arguments, size_class, **constants)
            self._tuned.add(key)


def _compiles(kernel: Any) -> bool:
    return isinstance(kernel, triton.JITFunction)


def _config(tile: Tile) -> Any:
    sizes = {name: size for name, size in tile.items() if name not in _OPTIONS}
    return triton.Config(sizes, **{name: tile[name] for name in _OPTIONS})


def _milliseconds(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Triton's own timer waits for the whole device, which would break another thread's graph capture."""
    call()  # compiles
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    keep_gpu_busy(_SPIN_CYCLES)
    start.record()
    for _ in range(_TIMED_CALLS):
        call()
    stop.record()
    stop.synchronize()
    return [start.elapsed_time(stop) / _TIMED_CALLS] * len(quantiles)
