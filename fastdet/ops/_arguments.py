"""Brings the box ops' arguments into the forms that their schemas take."""

import torch
from torch import Tensor


def choice(name: str, value: str, options: tuple[str, ...]) -> int:
    """The number by which the kernels know a string option."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return options.index(value)


def floating(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Integers become `dtype`. Anything else is left for the op to take or refuse."""
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.to(dtype)


def constant(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `floating`, for an argument that gets no gradient."""
    return tensor.detach() if tensor.requires_grad else floating(tensor, dtype)
