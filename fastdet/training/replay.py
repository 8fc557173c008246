"""Replays a training pass as a CUDA graph, once its first replay has agreed with the same pass run eagerly."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.checks import first_line
from fastdet.inference.cuda_graph import Function, GraphCache

_MAX_GRAPHS = 32
_TOLERANCE = 0.1  # relative to what a pass changes. With cuDNN's deterministic algorithms, the error is 0


class CheckedGraphs:
    """For functions that change the tensors of `state`. If a graph fails or disagrees, all later calls run eagerly.

    Whichever way a call runs, the state changes once, so a resumed run equals an unbroken one.
    """

    def __init__(self, device: torch.device, state: Sequence[Tensor], note: Callable[[str], None]) -> None:
        self._device, self._state, self._note = device, state, note
        self._graphs: GraphCache | None = GraphCache(device, _MAX_GRAPHS)

    def __len__(self) -> int:
        return len(self._graphs or ())

    def __call__(self, function: Function, inputs: Sequence[Tensor], seed: Callable[[], object]) -> Sequence[Tensor]:
        """`function(*inputs)` after `seed()`, which fixes its random draws."""
        if self._graphs is not None and self._graphs.would_capture(function, *inputs):
            before = [tensor.clone() for tensor in self._state]
            try:
                return self._first_replay(self._graphs, function, inputs, seed, before)
            except Exception as failure:  # a fault of the model's own is raised again by the eager call
                self._graphs, problem = None, first_line(failure)
            self._restore(before, seed)
            outputs = self._eagerly(function, inputs)
            self._note(f"Training goes on without CUDA graphs, which is slower. {problem}")
            return outputs
        seed()
        return self._eagerly(function, inputs) if self._graphs is None else self._graphs(function, *inputs)

    def _first_replay(
        self,
        graphs: GraphCache,
        function: Function,
        inputs: Sequence[Tensor],
        seed: Callable[[], object],
        before: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        seed()
        wanted = [*self._eagerly(function, inputs), *(tensor.clone() for tensor in self._state)]
        graphs.capture(function, *inputs)  # which runs the function, to warm it up
        self._restore(before, seed)
        outputs = graphs(function, *inputs)
        starts = [*map(torch.zeros_like, outputs), *before]
        for found, eager, start in zip([*outputs, *self._state], wanted, starts, strict=True):
            if not _distance(found, eager) <= _TOLERANCE * _distance(start, eager):
                raise FastdetError("a replay differed from the eager step")
        return outputs

    def _eagerly(self, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return function(*(tensor.to(self._device, non_blocking=True) for tensor in inputs))

    def _restore(self, values: Sequence[Tensor], seed: Callable[[], object]) -> None:
        for tensor, value in zip(self._state, values, strict=True):
            tensor.copy_(value)
        seed()


def _distance(one: Tensor, other: Tensor) -> float:
    """A step that overflows does so both ways, so what is not finite counts as zero."""
    return float(torch.dist(one.float().nan_to_num(0, 0, 0), other.float().nan_to_num(0, 0, 0)))
