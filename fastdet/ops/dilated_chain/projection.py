"""The chain's last 1×1 convolution, in torch's libraries and in two parts, so that nothing wide is concatenated.

The grown channels are followed by ones, and their weights by the bias, which so costs no pass over the output.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops._library import layout_of
from fastdet.ops.dilated_chain.steps import padded_width


class Projection(NamedTuple):
    wide: Tensor  # [outputs, input's channels, 1, 1]
    narrow: Tensor  # [outputs, padded width]: the grown channels' weights, the bias, zeros

    @classmethod
    def split(cls, weight: Tensor, bias: Tensor | None, channels: int) -> "Projection":
        matrix = weight[:, :, 0, 0]
        grown = matrix.shape[1] - channels
        narrow = matrix[:, channels:] if bias is None else torch.cat([matrix[:, channels:], bias[:, None]], dim=1)
        return cls(_as_filters(matrix[:, :channels]), F.pad(narrow, (0, padded_width(grown) - narrow.shape[1])))

    def __call__(self, input: Tensor, padded: Tensor) -> Tensor:
        images = input.shape[0]
        output = _convolve(input.to(self.wide.dtype), self.wide)
        output.flatten(2).baddbmm_(self.narrow.expand(images, -1, -1), padded.view(images, -1, padded.shape[1]).mT)
        return output


def input_gradients(grad: Tensor, weight: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the grown channels `[pixels, grown]`."""
    grad_input = _convolve(grad, _as_filters(weight[:, :channels, 0, 0].T))
    grad_grown = torch.bmm(grad.flatten(2).mT, weight[:, channels:, 0, 0].expand(grad.shape[0], -1, -1))
    return grad_input, grad_grown.flatten(0, 1)


def parameter_gradients(grad: Tensor, input: Tensor, grown: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias. `tf32` takes the wide part to Triton: torch's matmul has no TF32
    by default, where its convolutions have."""
    if tf32:
        from fastdet.ops.triton.weight_gradient import weight_gradient

        wide = weight_gradient(grad, input.to(grad.dtype))
    else:
        wide = _weight_gradient(grad, input.to(grad.dtype))
    count = grown.shape[1]
    padded = F.pad(grown.to(grad.dtype), (0, padded_width(count) - count), value=1)
    narrow = _weight_gradient(grad, padded.reshape(input.shape[0], *input.shape[2:], -1).permute(0, 3, 1, 2))
    return torch.cat([wide, narrow[:, :count]], dim=1)[:, :, None, None], narrow[:, count].clone()


def _as_filters(matrix: Tensor) -> Tensor:
    """A strided weight would pass for channels_last, and have an NCHW input converted and converted back."""
    return matrix.contiguous().view(*matrix.shape, 1, 1)


def _convolve(input: Tensor, filters: Tensor) -> Tensor:
    """A convolution, not a matmul, so that it has TF32 exactly when the unfused chain does.

    It serves the backward too, since cuDNN's backward convolutions may add with atomics and its forward ones do not.
    """
    return F.conv2d(input, filters).contiguous(memory_format=layout_of(input))


def _weight_gradient(grad: Tensor, features: Tensor) -> Tensor:
    """`[grad's channels, features' channels]`, without transposing either in memory."""
    if grad.is_contiguous(memory_format=torch.channels_last):
        return grad.movedim(1, -1).flatten(0, 2).T @ features.movedim(1, -1).flatten(0, 2)
    return torch.bmm(grad.flatten(2), features.flatten(2).mT).sum(0)
