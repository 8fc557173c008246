"""What the losses and their reference implementations share."""

from typing import Literal

from torch import Tensor

Reduction = Literal["none", "mean", "sum"]


def reduction_number(reduction: str) -> int:
    """The number by which the kernels know a reduction."""
    names = ["none", "mean", "sum"]
    if reduction not in names:
        raise ValueError(f"Invalid argument: reduction must be one of 'none', 'mean', 'sum', got '{reduction}'")
    return names.index(reduction)


UNREDUCED, MEAN = reduction_number("none"), reduction_number("mean")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The mean of no losses is 0."""
    number = reduction_number(reduction)
    if number == UNREDUCED:
        return losses
    return losses.sum() / max(losses.numel(), 1) if number == MEAN else losses.sum()


def expanded(tensor: Tensor, shape: list[int]) -> Tensor:
    """Broadcast to `shape` where that is possible. The op refuses a tensor that keeps another shape."""
    if tensor.dim() > len(shape) or list(tensor.shape) == shape:
        return tensor
    for i in range(1, tensor.dim() + 1):
        if tensor.size(-i) != shape[-i] and tensor.size(-i) != 1:
            return tensor
    return tensor.expand(shape)
