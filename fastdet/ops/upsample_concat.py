"""Bilinear resizing and channel concatenation in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._feature_maps import as_pair, empty_map, is_channels_last, promoted
from fastdet.ops._library import define, has_kernels

_join = define("upsample_concat(Tensor[] tensors, SymInt height, SymInt width, bool align_corners) -> Tensor")
# `slices` holds (first channel, channels, height, width) for each tensor whose gradient is wanted.
_join_backward = define("upsample_concat_backward(Tensor grad, SymInt[] slices, bool align_corners) -> Tensor[]")


def upsample_concat(
    tensors: Sequence[Tensor], size: int | Sequence[int] | None = None, align_corners: bool = False
) -> Tensor:
    """Resizes tensors bilinearly and joins them along channels, as `F.interpolate` and then `torch.cat` do.

    Args:
        tensors: Each `[N, Cᵢ, Hᵢ, Wᵢ]`, float, with any strides.
        size: An int or `(height, width)`. By default the first tensor's.
        align_corners: As in `F.interpolate`.

    Returns:
        `[N, ΣCᵢ, height, width]` in the dtype that `torch.cat` gives, also under autocast. Its layout, NCHW or
        channels_last, is that of the first tensor with more than one channel and pixel.
    """
    tensors = promoted(tensors, "tensors")
    for x in tensors:
        if x.dim() != 4:
            raise ValueError(f"each of tensors must have shape [N, C, H, W], got {list(x.shape)}")
    if not has_kernels(tensors[0]):
        return reference.upsample_concat(tensors, size, align_corners)
    height, width = tensors[0].shape[2:] if size is None else as_pair(size, "size")
    return _join(tensors, height, width, align_corners)


@torch.library.register_fake("fastdet::upsample_concat")
def _fake(tensors: list[Tensor], height: int, width: int, align_corners: bool) -> Tensor:
    shape = (tensors[0].shape[0], sum(x.shape[1] for x in tensors), height, width)
    return empty_map(tensors[0], shape, is_channels_last(tensors))


@torch.library.register_fake("fastdet::upsample_concat_backward")
def _fake_backward(grad: Tensor, slices: list[int], align_corners: bool) -> list[Tensor]:
    channels_last = is_channels_last([grad])
    return [empty_map(grad, (grad.shape[0], *slices[i + 1 : i + 4]), channels_last) for i in range(0, len(slices), 4)]


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    tensors, _, _, ctx.align_corners = inputs
    ctx.shapes = [x.shape[1:] for x in tensors]


def _backward(ctx: Any, grad: Tensor) -> tuple:
    # A tensor that was only copied gets a view of `grad`, as from torch.cat. One launch serves the others.
    grads: list[Tensor | None] = []
    resized, slices, first = [], [], 0
    for needed, (channels, height, width) in zip(ctx.needs_input_grad[0], ctx.shapes, strict=True):
        if needed and (height, width) != grad.shape[2:]:
            resized.append(len(grads))
            slices += [first, channels, height, width]
        grads.append(grad.narrow(1, first, channels) if needed else None)
        first += channels
    if resized:
        gathered = _join_backward(grad, slices, ctx.align_corners)
        for index, resized_grad in zip(resized, gathered, strict=True):
            grads[index] = resized_grad
    return grads, None, None, None


def _setup_second_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    grad, slices, ctx.align_corners = inputs
    ctx.shape, ctx.firsts = grad.shape, slices[::4]


def _second_backward(ctx: Any, grads: list[Tensor]) -> tuple:
    # The op is linear, so the backward of its backward is the op itself.
    total = grads[0].new_zeros(ctx.shape)
    for first, grad in zip(ctx.firsts, grads, strict=True):
        total[:, first : first + grad.shape[1]] += upsample_concat([grad], ctx.shape[2:], ctx.align_corners)
    return total, None, None


_join.register_gradient(_backward, _setup_context)
_join_backward.register_gradient(_second_backward, _setup_second_context)
