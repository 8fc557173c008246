"""The checks with which a route states which calls it covers. Each check raises `Uncovered` with the reason.

`torch.compile` traces these checks, so they read no tensor's values. A size that depends on data counts as a mismatch,
which sends the call to the original.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fastdet.ops import _native, private_torch
from fastdet.patching.fingerprints import home_of

FULL = (torch.float32, torch.float64)
HALF = (torch.float16, torch.bfloat16)
FLOATS = (*FULL, *HALF)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MAX_BOXES = 2**24  # the limit of the suppression ops
OWN_CODE = "has code of its own"  # a reason that ends so is also given as a warning


class Uncovered(Exception):
    """The call goes to the original. The message is for the report, so it holds no sizes or values."""


def require(condition: Any, reason: str) -> None:
    if not (guard_or_false(condition) if isinstance(condition, bool) else condition):
        raise Uncovered(reason)


def require_tensor(name: str, value: Any, shape: Sequence[Any] | None, dtypes: Sequence[torch.dtype]) -> None:
    """In `shape`, None is any size, and a leading `...` is any number of dimensions. With no `shape`, any will do."""
    if not isinstance(value, Tensor):
        raise Uncovered(f"{name} is not a tensor")
    if value.dtype not in dtypes:
        raise Uncovered(f"{name} has the dtype {value.dtype}")
    if shape is None:
        return
    open_ended = len(shape) > 0 and shape[0] is ...
    sizes = shape[1:] if open_ended else shape
    if value.dim() < len(sizes) or (value.dim() > len(sizes) and not open_ended):
        raise Uncovered(f"{name} has {value.dim()} dimensions")
    for found, wanted in zip(value.shape[value.dim() - len(sizes) :], sizes, strict=True):
        if wanted is not None and not guard_or_false(found == wanted):
            raise Uncovered(f"{name} has another shape")


def require_number(name: str, value: Any, low: float, high: float = 1e38) -> None:
    if not isinstance(value, int | float):
        raise Uncovered(f"{name} is not a Python number")
    if not low <= value <= high:
        raise Uncovered(f"{name} is out of range")


def require_integer(name: str, value: Any, low: int, high: int = 2**62) -> None:
    if not isinstance(value, int):
        raise Uncovered(f"{name} is not a Python integer")
    require_number(name, value, low, high)


def require_row_major(name: str, value: Tensor) -> None:
    """torch's elementwise ops give their result the order of their input's strides, and fastdet's do not."""
    for outer, inner in pairwise(value.stride()):
        if not guard_or_false(outer >= inner) and not value.is_contiguous():
            raise Uncovered(f"{name} is not row-major")


def require_eager() -> None:
    """For a route that must read its arguments' values before it knows whether it covers them."""
    require(not torch.compiler.is_dynamo_compiling(), "its arguments' values cannot be checked in a compiled graph")


def is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)


def same_under_autocast(tensor: Tensor) -> tuple[torch.dtype, ...]:
    """The dtypes that an op which autocasts to fp32 takes beside `tensor`."""
    return (torch.float32, *HALF) if is_autocast(tensor) and tensor.dtype != torch.float64 else (tensor.dtype,)


def require_method(instance: Any, owner: type, name: str) -> None:
    """For a method whose work a route takes over: neither a subclass nor `instance` itself may have its own."""
    if name in vars(instance) or getattr(type(instance), name, None) is not getattr(owner, name):
        raise Uncovered(f"{type(instance).__name__}.{name} {OWN_CODE}")


def require_skippable(layer: nn.Module, owner: type) -> None:
    """For a layer that a route does not call, because it does the work of `owner.forward` itself."""
    require_method(layer, owner, "forward")
    require_method(layer, owner, "__call__")
    require(not private_torch.may_have_hooks(layer), "a layer has hooks")


def require_stock(model: nn.Module, packages: tuple[str, ...]) -> None:
    """Every layer inside `model` must come from `packages` and be in inference.

    Then none of the user's code sees what a route does between the layers, and verification can run them twice.
    """
    for layer in list(model.modules())[1:]:
        kind = type(layer)
        if not kind.__module__.startswith(packages):
            raise Uncovered(f"it holds a {kind.__name__}")
        if "forward" in vars(layer) or not home_of(kind.forward).startswith(packages):
            raise Uncovered(f"{kind.__name__}.forward {OWN_CODE}")
        require(not private_torch.may_have_hooks(layer), "a layer has hooks")
        require(not layer.training, "a layer is in training mode")


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in `value` and in the lists, tuples and mappings that it holds."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def require_ordinary(tensors: list[Tensor]) -> None:
    """What every route needs: plain tensors on one device that has kernels, and nothing that redefines torch's ops."""
    if not tensors:
        return
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            raise Uncovered(f"an argument is a {type(tensor).__name__}")
        require(tensor.layout == torch.strided and not tensor.is_nested, "an argument is not a dense tensor")
        require(tensor.is_cpu or tensor.is_cuda, "an argument is on neither a CPU nor a CUDA GPU")
        require(tensor.is_cpu or _native.cuda is not None, "fastdet was built without its CUDA kernels")
    devices = [tensor.device for tensor in tensors if tensor.dim() > 0]
    require(all(device == devices[0] for device in devices), "the arguments are on several devices")
    require(not private_torch.may_have_function_mode(tensors), "a TorchFunctionMode is active")
    require(not private_torch.is_transformed(tensors), "it runs under torch.func or forward-mode differentiation")
