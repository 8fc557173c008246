"""mmcv's convolutions, for which fastdet has no kernels. Without compiled mmcv, torchvision and torch run them.

Their backward pass runs the convolution again, under autograd.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdet.patching.coverage import FLOATS, require, require_integer, require_tensor
from fastdet.patching.mmdet.extension import is_lite
from fastdet.patching.mmdet.functions import both_passes, pair
from fastdet.patching.routes import Route


def _covers_deformable(
    input: Any, offset: Any, weight: Any, groups: Any, deform_groups: Any, mask: Any = None, **geometry: Any
) -> None:
    """torchvision reads both counts of groups from the shapes."""
    require_tensor("input", input, (None,) * 4, FLOATS)
    require_tensor("weight", weight, (None,) * 4, FLOATS)
    require(weight.shape[1] * groups == input.shape[1], "groups does not fit the channels")
    taps = deform_groups * weight.shape[2] * weight.shape[3]
    require_tensor("offset", offset, (len(input), 2 * taps, None, None), FLOATS)
    if mask is not None:
        require_tensor("mask", mask, (len(input), taps, None, None), FLOATS)


def _covers_plain(bias: Any, im2col_step: Any, **arguments: Any) -> None:
    _covers_deformable(**arguments)
    batch = len(arguments["input"])
    require(bias is False and batch > 0 and batch % min(batch, im2col_step) == 0, "mmcv refuses these arguments")


def _plain(ctx: Any, input: Tensor, offset: Tensor, weight: Tensor, **options: Any) -> Tensor:
    ctx.im2col_step, ctx.bufs_ = options["im2col_step"], [None, None]
    return _forward(ctx, _convolve_plain, [input, offset, weight], options)


def _modulated(
    ctx: Any, input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    ctx.with_bias, ctx._bufs = bias is not None, [None, None]
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _forward(ctx, _convolve_modulated, [input, offset, mask, weight, bias], options)


def _forward(ctx: Any, convolve: Callable[..., Tensor], tensors: list[Tensor], options: dict[str, Any]) -> Tensor:
    """As in mmcv, the offsets set the dtype."""
    tensors = [each.type_as(tensors[1]) for each in tensors]
    ctx.stride, ctx.padding, ctx.dilation = geometry = [
        pair(options[name]) for name in ("stride", "padding", "dilation")
    ]
    ctx.groups, ctx.deform_groups, ctx.device = options["groups"], options["deform_groups"], tensors[0].device.type
    ctx.fastdet = functools.partial(_in_supported_dtype, convolve, geometry)
    ctx.save_for_backward(*tensors)
    return ctx.fastdet(*tensors)


def _gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        return torch.autograd.grad(ctx.fastdet(*leaves), leaves, grad_output)


def _plain_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grad_output), *[None] * 7


def _modulated_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    *grads, bias = _gradients(ctx, grad_output)
    return *grads, bias if ctx.with_bias else None, *[None] * 5


def _in_supported_dtype(convolve: Callable[..., Tensor], geometry: list[Any], *tensors: Tensor) -> Tensor:
    """torchvision takes bf16 only under autocast, which a backward pass is not under."""
    dtype = tensors[0].dtype
    return convolve(geometry, *(each.float() if dtype == torch.bfloat16 else each for each in tensors)).to(dtype)


def _convolve_plain(geometry: list[Any], input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    from torchvision.ops import deform_conv2d

    return deform_conv2d(input, offset, weight, None, *geometry)


def _convolve_modulated(
    geometry: list[Any], input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    from torchvision.ops import deform_conv2d

    height, width = (
        (side + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for side, kernel, step, pad, gap in zip(input.shape[2:], weight.shape[2:], *geometry, strict=True)
    )
    offset, mask = _as_read(offset, height, width), _as_read(mask, height, width)
    return deform_conv2d(input, offset, weight, bias, *geometry, mask=mask)


def _as_read(maps: Tensor, height: int, width: int) -> Tensor:
    """Of maps larger than its output, mmcv reads each image's first values. DyHead and GLIP are trained on that."""
    batch, channels = maps.shape[:2]
    if maps.shape[2] * maps.shape[3] <= height * width:
        return maps
    return maps.flatten(1)[:, : channels * height * width].reshape(batch, channels, height, width)


def _covers_masked(ctx: Any, features: Any, mask: Any, weight: Any, bias: Any, padding: Any, stride: Any) -> None:
    require_tensor("features", features, (1, None, None, None), FLOATS)
    require_tensor("weight", weight, (None, features.shape[1], None, None), FLOATS)
    if bias is not None:
        require_tensor("bias", bias, weight.shape[:1], FLOATS)
    require(isinstance(mask, Tensor) and mask.shape == (1, *features.shape[2:]), "mask has another shape")
    require(pair(stride) == (1, 1), "stride is not 1")
    for pad in pair(padding):
        require_integer("padding", pad, 0)
    keeps_size = [2 * pad + 1 for pad in pair(padding)] == list(weight.shape[2:])
    require(keeps_size, "the padding does not keep the size")


def _masked(
    ctx: Any, features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: Any, stride: Any
) -> Tensor:
    return (torch.conv2d(features, weight, bias, padding=padding) * (mask[:, None] > 0)).type_as(features).contiguous()


_PLAIN = "mmcv.ops.deform_conv:DeformConv2dFunction"
_MODULATED = "mmcv.ops.modulated_deform_conv:ModulatedDeformConv2dFunction"
ROUTES = [
    *both_passes(_PLAIN, _covers_plain, _plain, _plain_backward, [f"{_PLAIN}._output_size"], is_lite),
    *both_passes(
        _MODULATED, _covers_deformable, _modulated, _modulated_backward, [f"{_MODULATED}._output_size"], is_lite
    ),
    Route("mmcv.ops.masked_conv:MaskedConv2dFunction.forward", _covers_masked, _masked, is_needed=is_lite),
]
