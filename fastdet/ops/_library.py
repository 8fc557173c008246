"""What every op's Python side is written with."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdet.ops import _native
from fastdet.ops._op import Op

library = torch.library.Library("fastdet", "DEF")


def _refuse_cuda(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(_native.NO_CUDA_KERNELS)


def define(schema: str, waits: bool = False) -> Op:
    """Declares the op `torch.ops.fastdet.<name>`, whose kernels the extension modules supply.

    One that `waits` for the device cannot be part of a CUDA graph.
    """
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits))
    if _native.cuda is None:
        library.impl(name, _refuse_cuda, "CUDA")
    return Op(schema)


def define_in_python(schema: str, kernel: Callable[..., Any]) -> Op:
    """Declares an op whose `kernel`, on every device that has kernels, is a Python function of other ops."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
    return Op(schema)


def has_kernels(tensor: Tensor) -> bool:
    """False on devices such as MPS, where an op runs its reference."""
    return tensor.is_cpu or tensor.is_cuda or tensor.is_meta


def layout_of(tensor: Tensor) -> torch.memory_format:
    """The layout that an output made from `tensor` gets. `layout_of` in csrc/common/binding.h follows the same rule."""
    channels_inside = tensor.dim() == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1
    return torch.channels_last if channels_inside else torch.contiguous_format
