"""Counts what a GPU would be asked to do, from the ops that reach torch's dispatcher. It needs no GPU."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        elif not op.is_view and kind not in NO_KERNEL and (tensors := _tensors(args, result)):
            self._count(kind.__name__, *tensors)
        return result

    def _count(self, name: str, *tensors: Tensor) -> None:
        self.launches[name] += 1
        self.bytes[name] += sum(tensor.nbytes for tensor in tensors)


def _tensors(*values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
