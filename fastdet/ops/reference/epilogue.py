"""What follows a convolution, one torch op at a time."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class FrozenNorm(NamedTuple):
    """A batch norm that uses its running statistics, for `conv_epilogue`.

    Attributes:
        running_mean: `[C]`.
        running_var: `[C]`.
        weight: `[C]`.
        bias: `[C]`.
        eps: A constant that is added to the variance.
    """

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    eps: float = 1e-5


def conv_epilogue(
    input: Tensor,
    bias: Tensor | None = None,
    *,
    norm: FrozenNorm | None = None,
    residuals: Sequence[Tensor] = (),
    relu: bool = False,
    pool: bool = False,
    ceil_mode: bool = False,
) -> Tensor:
    dtype = reduce(torch.promote_types, [x.dtype for x in residuals], input.dtype)
    math = torch.promote_types(dtype, torch.float32)
    output = input.to(math)
    if bias is not None:
        output = output + bias.to(math)[:, None, None]
    if norm is not None:
        mean, variance, weight, shift = (values.to(math)[:, None, None] for values in norm[:4])
        output = (output - mean.detach()) * (weight * (variance.detach() + norm.eps).rsqrt()) + shift
    for residual in residuals:
        same_size = residual.shape[2:] == input.shape[2:]
        output = output + (residual if same_size else F.interpolate(residual.to(math), input.shape[2:]))
    if relu:
        output = output.relu()
    if pool:
        output = F.max_pool2d(output, 2, ceil_mode=ceil_mode)
    return output.to(dtype)
