"""Runs functions of CUDA tensors as CUDA graphs, one for each function and input shape."""

import gc
import itertools
import statistics
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fastdet.devices import changed
from fastdet.inference.static import NotStatic, only_static_ops
from fastdet.nn.streams import lending

Function = Callable[..., Sequence[Tensor]]

# A process can have one capture under way. Starting one, or cuDNN's search, also waits for the whole device, which
# would break another thread's capture. Take this lock before any `_Streams.lock`.
CAPTURING = threading.RLock()

_POOLED_STREAMS = 32  # torch hands out this many in turn
_STREAMS_PER_GRAPH = 4  # HRNet's branches
_TIMED_REPLAYS = 7


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class _Streams:
    """Capture streams and every graph captured on them, which take turns and are destroyed together.

    They share the streams' cuBLAS workspaces, and torch frees those with the first of them (pytorch/pytorch#193402).
    """

    _owners: ClassVar[WeakValueDictionary[object, "_Streams"]] = WeakValueDictionary()

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        self.main, *self.sides = streams
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()
        self._owners.update(dict.fromkeys(streams, self))

    @classmethod
    def take(cls, device: torch.device) -> "_Streams":
        """Streams that no other cache has, unless too few are left."""
        with CAPTURING:
            # At this priority they are not from the pool that torch's own captures draw from.
            pool = dict.fromkeys(torch.cuda.Stream(device, priority=-1) for _ in range(_POOLED_STREAMS))
            owners = {stream: cls._owners.get(stream) for stream in pool}
            free = [stream for stream, owner in owners.items() if owner is None]
            if len(free) >= _STREAMS_PER_GRAPH or len(free) == len(pool):
                return cls(free[:_STREAMS_PER_GRAPH])
            return min(filter(None, owners.values()), key=lambda owner: len(owner.graphs))


@contextmanager
def _uncollected() -> Iterator[None]:
    """The garbage collector might destroy another graph, which breaks the capture of this one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _key(function: Function, inputs: Sequence[Tensor], parallel: bool) -> object:
    return function, parallel, *((tensor.shape, tensor.dtype) for tensor in inputs)


def _copies(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in outputs]


class GraphCache:
    """Captures a function the first time it meets a shape. Past `capacity` graphs, a new one runs without a graph.

    All graphs share their inputs' memory and one pool, so many shapes cost little more than the largest. A replay may
    then overwrite another graph's outputs. That is safe because calls take turns, on the host and on the device, and
    each copies its outputs before the next begins. With `search`, cuDNN times its algorithms before each capture.
    """

    def __init__(self, device: torch.device, capacity: int = 128, search: bool = False) -> None:
        self._device = device
        self._capacity = capacity
        self._search = search
        self._captures: dict[object, _Capture] = {}
        self._refused: set[Function] = set()
        self._streams = _Streams.take(device)

    def __len__(self) -> int:
        return len(self._captures)

    def __call__(
        self, function: Function, *inputs: Tensor, parallel: bool = False, copy: Callable[..., Any] = _copies
    ) -> Any:
        """What `copy` makes of the outputs of `function(*inputs)`. An input may be in pinned memory on the host.

        With `parallel`, the function's `parallel_map`s become parallel branches of the graph.
        """
        with torch.cuda.device(self._device):
            # A caller who is building a graph of their own gets the kernels in that.
            capture = None if torch.cuda.is_current_stream_capturing() else self._find(function, inputs, parallel)
            if capture is None:
                return copy(function(*(tensor.to(self._device, non_blocking=True) for tensor in inputs)))
            with self._streams.lock:
                stream = torch.cuda.current_stream()
                stream.wait_event(self._streams.finished)
                for static, tensor in zip(capture.inputs, inputs, strict=True):
                    static.copy_(tensor, non_blocking=tensor.is_cpu)
                capture.graph.replay()
                outputs = copy(capture.outputs)
                self._streams.finished.record(stream)
                return outputs

    def time(self, function: Function, *inputs: Tensor, parallel: bool = False) -> tuple[list[Tensor], float]:
        """The outputs of a replay, and the median of the milliseconds that several take on the device."""
        capture = self.capture(function, *inputs, parallel=parallel)
        outputs = self(function, *inputs, parallel=parallel)
        with torch.cuda.device(self._device), self._streams.lock:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_REPLAYS + 1)]
            for event in events:
                capture.graph.replay()
                event.record()
            events[-1].synchronize()
        return outputs, statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))

    def would_capture(self, function: Function, *inputs: Tensor, parallel: bool = False) -> bool:
        """Whether this call has no graph yet, and there is room for one."""
        is_new = _key(function, inputs, parallel) not in self._captures and function not in self._refused
        return is_new and len(self) < self._capacity

    def capture(self, function: Function, *inputs: Tensor, parallel: bool = False) -> _Capture:
        """Makes the graph of this call, for which the function runs twice. Raises `NotStatic` if it can have none."""
        key = _key(function, inputs, parallel)
        search = changed(torch.backends.cudnn, benchmark=True) if self._search else nullcontext()
        with CAPTURING, self._streams.lock, torch.cuda.device(self._device):
            if key not in self._captures:
                with search, lending(self._streams.sides if parallel else ()):
                    self._captures[key] = self._capture(function, inputs)
        return self._captures[key]

    def _find(self, function: Function, inputs: Sequence[Tensor], parallel: bool) -> _Capture | None:
        capture = self._captures.get(_key(function, inputs, parallel))
        if capture is None and self.would_capture(function, *inputs, parallel=parallel):
            try:
                return self.capture(function, *inputs, parallel=parallel)
            except NotStatic as reason:
                self._refused.add(function)
                warnings.warn(f"fastdet runs this model without a CUDA graph, since {reason}", stacklevel=1)
        return capture

    def _capture(self, function: Function, inputs: Sequence[Tensor]) -> _Capture:
        current, main = torch.cuda.current_stream(), self._streams.main  # the pool's memory is reused within a stream
        current.wait_event(self._streams.finished)
        statics = [self._static_copy(index, tensor) for index, tensor in enumerate(inputs)]
        main.wait_stream(current)
        try:
            with torch.cuda.stream(main):
                function(*statics)  # cuDNN, cuBLAS and Triton set themselves up on first use, which cannot be captured
                with only_static_ops(self._device):
                    function(*statics)
        finally:
            current.wait_stream(main)
        graph = torch.cuda.CUDAGraph()
        self._streams.graphs.append(graph)  # also if its capture fails
        pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        # thread_local lets other threads, such as a loader that pins memory, go on using CUDA meanwhile.
        with (
            _uncollected(),
            torch.cuda.stream(current),  # which a failed capture would not put back
            torch.cuda.graph(graph, pool=pool, stream=main, capture_error_mode="thread_local"),
        ):
            outputs = function(*statics)
        return _Capture(graph, statics, outputs)

    def _static_copy(self, index: int, tensor: Tensor) -> Tensor:
        """Outside the pool, where no replay writes; in another shape's memory if that is large enough."""
        copy = tensor.to(self._device, copy=True)
        for other in (x for capture in self._captures.values() for x in capture.inputs[index : index + 1]):
            if other.dtype == copy.dtype and other.numel() >= copy.numel():
                return other.as_strided(copy.shape, copy.stride()).copy_(copy)
        return copy
