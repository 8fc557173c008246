"""Counts what a GPU would be asked to do, from the ops that reach torch's dispatcher. It needs no GPU."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdet.nn import conv
from fastdet.training import TrainingStep
from fastdet.training.trainer import Inputs

aten = torch.ops.aten
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm}


class Traffic(TorchDispatchMode):
    """One launch for each op that is no view, and the bytes of its tensors unless it is a convolution or a GEMM.

    cuDNN adds a convolution's bias, and sums its gradient, in a pass of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    @classmethod
    def of(cls, call: Callable[[], object]) -> "Traffic":
        with cls() as traffic:
            call()
        return traffic

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **(kwargs or {})), op.overloadpacket
        if kind is aten.convolution:
            self._count("convolution")
            if args[2] is not None:
                self._count("bias", result, result)
        elif kind is aten.convolution_backward:
            self.launches["convolution"] += sum(args[-1][:2])
            if args[-1][2]:
                self._count("bias", args[0])
        elif kind in PRODUCTS:
            self._count("GEMM")
        elif (
            not op.is_view and kind not in NO_KERNEL and op.namespace != "prim" and (tensors := _tensors(args, result))
        ):
            self._count(kind.__name__, *tensors)
        return result

    def _count(self, name: str, *tensors: Tensor) -> None:
        self.launches[name] += 1
        self.bytes[name] += sum(tensor.nbytes for tensor in tensors)


class StepTraffic(Traffic):
    """Also counts the trainer's `own` launches: those outside the model's forward pass and autograd's backward pass."""

    own = 0
    _in_model = False

    @classmethod
    def of_step(cls, step: TrainingStep, batch: Sequence[Any]) -> "StepTraffic":
        """The tensors are fake, so reading a value, or a shape that depends on one, is an error."""
        traffic, trainer = cls(), step._trainer
        trainer.model.register_forward_pre_hook(lambda *_: setattr(traffic, "_in_model", True))
        trainer.model.register_forward_hook(lambda *_: setattr(traffic, "_in_model", False))
        with FakeTensorMode(allow_non_fake_inputs=True), traffic:
            trainer.step(0, [Inputs(*batch)])
        return traffic

    def _count(self, name: str, *tensors: Tensor) -> None:
        super()._count(name, *tensors)
        self.own += not self._in_model and torch._C._current_graph_task_id() < 0


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Makes CPU tensors take the branches that a GPU's do."""
    original = conv.takes_cpu_path
    modules = [module for name, module in sys.modules.items() if name.startswith("fastdet.")]
    with ExitStack() as stack:
        for module in (module for module in modules if vars(module).get("takes_cpu_path") is original):
            stack.enter_context(mock.patch.object(module, "takes_cpu_path", lambda _: False))
        yield


def _tensors(*values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
