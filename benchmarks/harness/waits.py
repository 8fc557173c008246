"""Counts the launches and the waits that a GPU would have outside a model's network, from a run on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from harness.traffic import Traffic, aten

# Ops that give the host a value, or a result whose size depends on values.
READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim}
SUPPRESSIONS = {"nms", "batched_nms", "soft_nms"}


class Waits(Traffic):
    """Uploads count as neither. An op on a tensor that a GPU run would keep on the host counts as any other."""

    waits = 0
    _depth = 0  # of the network's modules that are running

    @classmethod
    def outside(cls, network: Sequence[nn.Module], call: Callable[[], object]) -> "Waits":
        counts = cls()
        with ExitStack() as stack:
            for module in network:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: counts._descend(1)))
                stack.enter_context(module.register_forward_hook(lambda *_: counts._descend(-1)))
            for name in ("cpu", "tolist"):  # on the CPU, these reach no op
                stack.enter_context(counts._counting(name))
            with counts:
                call()
        return counts

    def _descend(self, levels: int) -> None:
        self._depth += levels

    @contextmanager
    def _counting(self, name: str) -> Iterator[None]:
        method = getattr(Tensor, name)

        def counted(tensor: Tensor) -> Any:
            self.waits += not self._depth
            return method(tensor)

        with mock.patch.object(Tensor, name, counted):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._depth:
            return op(*args, **(kwargs or {}))
        kind = op.overloadpacket
        self.waits += kind in READS or kind.__name__ in SUPPRESSIONS
        # Indexing by a mask calls `nonzero`, unless it only fills in one value.
        if kind is aten.index or (kind is aten.index_put_ and (args[2].numel() != 1 or len(args[1]) > 1)):
            self.waits += sum(index is not None and index.dtype == torch.bool for index in args[1])
        return super().__torch_dispatch__(op, types, args, kwargs)
