"""AFE-SSD's densely connected dilated convolutions, layer by layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ChainNorm(NamedTuple):
    """One batch normalisation, with the meanings of `torch.nn.functional.batch_norm`'s arguments.

    Attributes:
        running_mean: `[channels]`. With `training` it may be None, and is otherwise updated in place.
        running_var: The same.
        weight: `[channels]`.
        bias: `[channels]`.
        training: Uses the batch's statistics.
        momentum: The batch's share in the update of the running statistics.
        eps: Is added to the variance.
    """

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor
    bias: Tensor
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


class ChainLayer(NamedTuple):
    """BN, ReLU, 1×1 convolution by `weight1`, then BN, ReLU, dilated 3×3 convolution by `weight2`.

    Attributes:
        norm1: Over the `Cᵢ` channels that the layer reads.
        weight1: `[bottleneck, Cᵢ, 1, 1]`.
        norm2: Over `bottleneck` channels.
        weight2: `[growth, bottleneck, 3, 3]`.
        dilation: Of the 3×3 convolution, whose zero padding keeps the size.
    """

    norm1: ChainNorm
    weight1: Tensor
    norm2: ChainNorm
    weight2: Tensor
    dilation: int


def dilated_conv_chain(
    input: Tensor, layers: Sequence[ChainLayer], weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Each layer appends its channels to all earlier ones; `weight` and `bias` are a last 1×1 convolution."""
    features = input
    for layer in layers:
        hidden = F.conv2d(_norm_relu(features, layer.norm1), layer.weight1)
        grown = F.conv2d(
            _norm_relu(hidden, layer.norm2), layer.weight2, padding=layer.dilation, dilation=layer.dilation
        )
        features = torch.cat([features, grown], dim=1)
    return F.conv2d(features, weight, bias)


def _norm_relu(features: Tensor, norm: ChainNorm) -> Tensor:
    return F.batch_norm(features, *norm).relu_()
