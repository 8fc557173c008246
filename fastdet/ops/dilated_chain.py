"""The dilated convolution chain."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from fastdet.ops.reference import dilated_chain as reference
from fastdet.ops.reference.dilated_chain import ChainLayer

ChainImplementation = Literal["auto", "native", "triton", "reference"]


def dilated_conv_chain(
    input: Tensor,
    layers: Sequence[ChainLayer],
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    implementation: ChainImplementation = "auto",
) -> Tensor:
    """Densely connected dilated convolutions over `input` `[B, C, H, W]`, closed by a 1×1 convolution."""
    return reference.dilated_conv_chain(input, layers, weight, bias)
