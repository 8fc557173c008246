"""The dtype and layout of what an op makes from several feature maps."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor

from fastdet.ops._library import layout_of


def promoted(maps: Sequence[Tensor], name: str) -> list[Tensor]:
    """`maps` in their common dtype, as `torch.cat` would choose it. Under autocast, layers return different ones."""
    if isinstance(maps, Tensor):
        raise TypeError(f"{name} must be a sequence of tensors, got one tensor")
    if len(maps) == 0:
        raise ValueError(f"{name} must hold at least one tensor")
    for x in maps:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"{name} must hold floating-point tensors, got {getattr(x, 'dtype', type(x).__name__)}")
    if all(x.dtype == maps[0].dtype for x in maps):  # promote_types is an op, and costs a dispatch
        return list(maps)
    dtype = reduce(torch.promote_types, [x.dtype for x in maps])
    return [x if x.dtype == dtype else x.to(dtype) for x in maps]


def is_channels_last(maps: Sequence[Tensor]) -> bool:
    """The layout of the first map that has one: a single channel or pixel fits both. The bindings use the same rule."""
    for x in maps:
        if x.shape[1] > 1 and (x.shape[2] > 1 or x.shape[3] > 1):
            return layout_of(x) == torch.channels_last
    return False


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def empty_map(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last))


def as_pair(size: int | Sequence[int], name: str) -> tuple[int, int]:
    """`(height, width)` from one integer or two."""
    pair = tuple(size) if isinstance(size, Iterable) and getattr(size, "ndim", 1) > 0 else (size, size)
    if len(pair) != 2 or any(isinstance(side, float) or not hasattr(side, "__index__") for side in pair):
        raise ValueError(f"{name} must be an int or (height, width), got {size}")
    return cast(tuple[int, int], pair)
