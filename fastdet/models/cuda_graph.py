"""Runs a function of CUDA tensors as one CUDA graph per input shape."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class GraphCache:
    """Captures `function` the first time it meets a shape, and keeps the `capacity` graphs used last.

    All graphs share one memory pool, so many shapes cost little more than the largest. A replay may then overwrite
    another graph's outputs. That is safe because calls take turns, on the host and on the device, and each copies its
    outputs before the next begins.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], device: torch.device, capacity: int = 32) -> None:
        self._function = function
        self._device = device
        self._capacity = capacity
        self._captures: OrderedDict[object, _Capture] = OrderedDict()
        self._lock = threading.Lock()
        self._stream = torch.cuda.Stream(device)  # the pool's memory is reused only within one stream
        self._finished = torch.cuda.Event()

    def __len__(self) -> int:
        return len(self._captures)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with self._lock, torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():  # the caller is building a graph of their own
                return list(self._function(*inputs))
            stream = torch.cuda.current_stream()
            stream.wait_event(self._finished)
            capture = self._capture_for(inputs)
            for static, tensor in zip(capture.inputs, inputs, strict=True):
                static.copy_(tensor)
            capture.graph.replay()
            outputs = [tensor.clone() for tensor in capture.outputs]
            self._finished.record(stream)
            return outputs

    def _capture_for(self, inputs: Sequence[Tensor]) -> _Capture:
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._captures:
            self._captures[key] = self._capture(inputs)
            # Only now: a pool dies with its last graph, and capturing has waited for every earlier replay.
            if len(self._captures) > self._capacity:
                self._captures.popitem(last=False)
        self._captures.move_to_end(key)
        return self._captures[key]

    def _capture(self, inputs: Sequence[Tensor]) -> _Capture:
        statics = [tensor.clone() for tensor in inputs]  # outside the pool, where no replay writes
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(2):  # cuDNN, cuBLAS and Triton set themselves up on first use, which cannot be captured
                self._function(*statics)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        # thread_local lets other threads, such as a loader that pins memory, go on using CUDA meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._function(*statics)
        return _Capture(graph, statics, outputs)
