"""Converts the box ops' arguments to the types and shapes that their schemas take."""

import torch
from torch import Tensor

from fastdet.ops._script import script_form


def choice(name: str, value: str, options: tuple[str, ...]) -> int:
    """The number by which the kernels know a string option."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return options.index(value)


@script_form(choice)
def _script_choice(name: str, value: str, options: list[str]) -> int:
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, got '{value}'")
    return options.index(value)


def floating(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Integers become `dtype`. Anything else is left for the op to take or refuse."""
    return tensor if tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized else tensor.to(dtype)


def constant(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `floating`, for an argument that gets no gradient."""
    return tensor.detach() if tensor.requires_grad else floating(tensor, dtype)


@script_form(constant)
def _script_constant(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Asks only what ONNX's exporter can answer."""
    return tensor.detach() if tensor.is_floating_point() else tensor.to(dtype)


def comparable_labels(idxs: Tensor) -> Tensor:
    """The ops compare float classes, as in YOLO's rows, by their bits. Adding 0 turns -0 into 0."""
    return idxs.detach().double() + 0.0 if idxs.is_floating_point() else idxs.long()


def broadcast_lists(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Two lists of boxes with the same leading dimensions, where they broadcast."""
    if boxes1.dim() >= 2 and boxes2.dim() >= 2 and boxes1.shape[:-2] != boxes2.shape[:-2]:
        return _spread(boxes1, boxes2), _spread(boxes2, boxes1)
    return boxes1, boxes2


def _spread(boxes: Tensor, other: Tensor) -> Tensor:
    """Broadcast to the leading dimensions of `other` where it can be. The op refuses lists that still differ."""
    shape = list(boxes.shape)
    for i in range(3, other.dim() + 1):
        if i > len(shape):
            shape.insert(0, other.size(-i))
        elif shape[-i] == 1:
            shape[-i] = other.size(-i)
    return boxes.expand(shape)


def require_one_device(**tensors: Tensor | None) -> None:
    """For fake kernels. One meta argument is enough to reach them, and must not get uninitialised real results."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise RuntimeError(f"all tensors must be on one device, got {found}")
