"""A function of CUDA tensors as a CUDA graph, in the way of PyTorch's manual."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Graphed:
    """Captures `function` once for each shape. The next call overwrites the outputs.

    The first call's tensors become the graph's inputs, so a caller that passes the same ones again pays for no copy.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._captures: dict[object, tuple[torch.cuda.CUDAGraph, Sequence[Tensor], Sequence[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captures:
            self._captures[shapes] = self._capture(inputs)
        graph, statics, outputs = self._captures[shapes]
        for static, tensor in zip(statics, inputs, strict=True):
            if static is not tensor:
                static.copy_(tensor)
        graph.replay()
        return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor], Sequence[Tensor]]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._function(*inputs)  # compiles, and lets cuDNN search
            torch.cuda.set_sync_debug_mode("error")  # a wait during the capture would spoil the captures after it too
            try:
                self._function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            outputs = self._function(*inputs)
        return graph, inputs, outputs
