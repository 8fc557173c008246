"""Finds out whether a function can be a CUDA graph. It does not try a capture, since a failed one can break torch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.ops.private_torch import DispatchMode

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
_COPIES = ("aten.copy_.", "aten._to_copy.")
_INDEXING = ("aten.index.", "aten.index_put")  # their shapes depend on the data only if an index is a mask


class NotStatic(FastdetError):
    """An op waits for the device or works on the host, and a replay would do neither."""


def only_static_ops(device: torch.device) -> AbstractContextManager[Any]:
    """Raises `NotStatic` at the first such op of this thread, or of a backward pass that it starts."""
    if DispatchMode is None:
        return nullcontext()

    class Watch(DispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _waits(op, args):
                raise NotStatic(f"{op} makes the host wait for the device")
            result = op(*args, **(kwargs or {}))
            tensors = _tensors([args, list((kwargs or {}).values()), result])
            is_random = torch.Tag.nondeterministic_seeded in op.tags and not any(
                x.device.type == device.type for x in tensors
            )
            if is_random or (str(op).startswith(_COPIES) and len({x.device.type for x in tensors}) > 1):
                raise NotStatic(f"{op} involves the host's memory")
            return result

    return Watch()


def _waits(op: Any, args: Any) -> bool:
    if str(op).startswith(_INDEXING):
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return not _WAITING.isdisjoint(op.tags)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
