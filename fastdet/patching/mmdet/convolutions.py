"""mmcv's convolutions, for which fastdet has no kernels. Without compiled mmcv, torchvision and torch run them."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from fastdet.patching.changes import Change
from fastdet.patching.mmdet.functions import Redirect


def changes(host: ModuleType) -> Iterator[Change]:
    modulated = host.modulated_deform_conv.ModulatedDeformConv2dFunction
    yield Redirect(host.deform_conv.DeformConv2dFunction, _deform_conv, host.deform_conv2d)
    yield Redirect(modulated, _modulated_deform_conv, host.modulated_deform_conv2d)
    yield Redirect(host.masked_conv.MaskedConv2dFunction, _masked_conv, host.masked_conv2d)


def _deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    if bias:  # which mmcv refuses
        return NotImplemented
    return _convolve(input, offset, None, weight, None, _pair(stride), _pair(padding), _pair(dilation))


def _modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    geometry = _pair(stride), _pair(padding), _pair(dilation)
    height, width = (
        (side + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for side, kernel, step, pad, gap in zip(input.shape[2:], weight.shape[2:], *geometry, strict=True)
    )
    return _convolve(input, _as_read(offset, height, width), _as_read(mask, height, width), weight, bias, *geometry)


def _as_read(maps: Tensor, height: int, width: int) -> Tensor:
    """Of maps larger than its output, mmcv reads each image's first values. DyHead and GLIP are trained on that."""
    batch, channels = maps.shape[:2]
    if maps.shape[2] * maps.shape[3] <= height * width:
        return maps
    return maps.flatten(1)[:, : channels * height * width].reshape(batch, channels, height, width)


def _convolve(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor:
    """torchvision reads both counts of groups from the shapes. As in mmcv, the offsets set the dtype."""
    from torchvision.ops import deform_conv2d

    mask, bias = (None if each is None else each.type_as(offset) for each in (mask, bias))
    return deform_conv2d(input.type_as(offset), offset, weight.type_as(offset), bias, *geometry, mask=mask)


def _masked_conv(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: Any = 0, stride: Any = 1
) -> Tensor:
    if _pair(stride) != (1, 1):  # which mmcv refuses
        return NotImplemented
    return torch.conv2d(features, weight, bias, padding=padding) * (mask[:, None] > 0)
