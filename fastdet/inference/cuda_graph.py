"""Runs a function of CUDA tensors as one CUDA graph per input shape."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fastdet.devices import changed

_POOLED_STREAMS = 32  # torch hands out this many in turn


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class _Lane:
    """A capture stream and every graph captured on it, which take turns and are destroyed together.

    They share the stream's cuBLAS workspace, and torch frees that with the first of them (pytorch/pytorch#193402).
    """

    _in_use: ClassVar[WeakValueDictionary[object, "_Lane"]] = WeakValueDictionary()

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()

    @classmethod
    def take(cls, device: torch.device) -> "_Lane":
        """A lane that no other cache has, unless all are in use."""
        for _ in range(_POOLED_STREAMS):
            stream = torch.cuda.Stream(device, priority=-1)  # not the pool that torch's own captures draw from
            if stream not in cls._in_use:
                break
        return cls._in_use.setdefault(stream, cls(stream))


class GraphCache:
    """Captures `function` the first time it meets a shape. Past `capacity` shapes, a new one runs without a graph.

    All graphs share their inputs' memory and one pool, so many shapes cost little more than the largest. A replay may
    then overwrite another graph's outputs. That is safe because calls take turns, on the host and on the device, and
    each copies its outputs before the next begins. With `search`, cuDNN times its algorithms before each capture.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], device: torch.device, capacity: int = 128, search: bool = False
    ) -> None:
        self._function = function
        self._device = device
        self._capacity = capacity
        self._search = search
        self._captures: dict[object, _Capture] = {}
        self._lane = _Lane.take(device)

    def __len__(self) -> int:
        return len(self._captures)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        with self._lane.lock, torch.cuda.device(self._device):
            is_full = key not in self._captures and len(self) >= self._capacity
            if is_full or torch.cuda.is_current_stream_capturing():  # or the caller is building a graph of their own
                return list(self._function(*inputs))
            stream = torch.cuda.current_stream()
            stream.wait_event(self._lane.finished)
            if key not in self._captures:
                with changed(torch.backends.cudnn, benchmark=True) if self._search else nullcontext():
                    self._captures[key] = self._capture(inputs)
            capture = self._captures[key]
            for static, tensor in zip(capture.inputs, inputs, strict=True):
                static.copy_(tensor)
            capture.graph.replay()
            outputs = [tensor.clone() for tensor in capture.outputs]
            self._lane.finished.record(stream)
            return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> _Capture:
        statics = [self._static_copy(index, tensor) for index, tensor in enumerate(inputs)]
        side = self._lane.stream  # the pool's memory is reused only within one stream
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):  # cuDNN, cuBLAS and Triton set themselves up on first use, which cannot be captured
                self._function(*statics)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        self._lane.graphs.append(graph)  # also if its capture fails
        pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        # thread_local lets other threads, such as a loader that pins memory, go on using CUDA meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local"):
            outputs = self._function(*statics)
        return _Capture(graph, statics, outputs)

    def _static_copy(self, index: int, tensor: Tensor) -> Tensor:
        """Outside the pool, where no replay writes; in another shape's memory if that is large enough."""
        copy = tensor.clone()
        for other in (x for capture in self._captures.values() for x in capture.inputs[index : index + 1]):
            if other.dtype == copy.dtype and other.numel() >= copy.numel():
                return other.as_strided(copy.shape, copy.stride()).copy_(copy)
        return copy
