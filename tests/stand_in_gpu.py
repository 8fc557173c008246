"""As much of torch.cuda as fastdet's graphs use, for CPU tensors."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recorder(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.steps.append((op, args, kwargs or {}, result))
        return result


class StandInGpu:
    """A graph records ops, and replays them into the same tensors. An op takes a millisecond on its clock.

    As in torch 2.14, there are 32 streams, and destroying a graph breaks the others that were captured on its stream.
    """

    def __init__(self, monkeypatch):
        gpu, streams = self, itertools.cycle([mock.Mock(destroyed=0) for _ in range(32)])
        self.clock, self.replays_stale, self.searched = 0, False, []

        class Graph:
            stream = None

            def pool(self):
                return 0, 1

            @torch.no_grad()
            def replay(self):
                assert self.stream.destroyed == self.destroyed, "cuBLAS's workspace was freed"
                gpu.clock += len(self.steps)
                for op, args, kwargs, result in [] if gpu.replays_stale else self.steps:
                    for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor):
                            old.copy_(new)

            def __del__(self):
                if self.stream:
                    self.stream.destroyed += 1

        class Event(mock.Mock):
            def record(self, stream=None):
                self.time = gpu.clock

            def elapsed_time(self, end):
                return end.time - self.time

        def capture(graph, stream, **options):
            graph.steps, graph.stream, graph.destroyed = [], stream, stream.destroyed
            self.searched.append(torch.backends.cudnn.benchmark)
            return _Recorder(graph.steps)

        for name, stand_in in {
            "CUDAGraph": Graph,
            "graph": capture,
            "Event": Event,
            "Stream": lambda *_, **__: next(streams),
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "current_stream": lambda *_: mock.Mock(),
            "get_device_name": lambda *_: "stand-in",
            "is_current_stream_capturing": lambda: False,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
