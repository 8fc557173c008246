"""Decodes a network's deltas to boxes clipped to their image, with one kernel forward and one backward."""

import math
from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.decode import MAX_LOG_SCALE

_INPUTS = (
    "Tensor deltas, Tensor priors, Tensor? image_sizes, float centre_std, float size_std, float min_log_scale, "
    "float max_log_scale"
)
_decode = define(f"decode_boxes({_INPUTS}) -> Tensor")
_decode_backward = define(f"decode_boxes_backward(Tensor grad, {_INPUTS}) -> Tensor")


def decode_boxes(
    deltas: Tensor,
    priors: Tensor,
    image_sizes: Tensor | None = None,
    *,
    stds: tuple[float, float] = (1.0, 1.0),
    limit_shrink: bool = True,
) -> Tensor:
    """Moves and resizes `priors` by `deltas`, and clips the boxes to their image.

    Args:
        deltas: `[B, N, 4]`, float, with any strides: the centre's offset in prior sizes, then the log of the relative
            size. Without `image_sizes` it may be `[N, 4]`. Only this argument has a gradient.
        priors: `[N, 4]` or `[B, N, 4]` as `(x1, y1, x2, y2)`, float.
        image_sizes: `[B, 2]` integers, the `(height, width)` that each image's boxes are clipped to. None does not
            clip.
        stds: The standard deviations by which the offsets and the log sizes are multiplied.
        limit_shrink: A side grows by at most 62.5 times. With this it also shrinks by at most that much.

    Returns:
        `(x1, y1, x2, y2)` boxes in the shape of `deltas`, in fp32, or fp64 if `deltas` or `priors` is.
    """
    if not has_kernels(deltas) or torch.onnx.is_in_onnx_export():
        return reference.decode_boxes(deltas, priors, image_sizes, stds=stds, limit_shrink=limit_shrink)
    if deltas.dim() == 2 and image_sizes is None:
        return decode_boxes(deltas[None], priors, stds=stds, limit_shrink=limit_shrink)[0]
    if priors.dtype == torch.float64:
        deltas = deltas.double()
    return _decode(deltas, priors, image_sizes, *stds, -MAX_LOG_SCALE if limit_shrink else -math.inf, MAX_LOG_SCALE)


@torch.library.register_fake("fastdet::decode_boxes")
def _fake(deltas: Tensor, priors: Tensor, image_sizes: Tensor | None, *coding: float) -> Tensor:
    require_one_device(deltas=deltas, priors=priors, image_sizes=image_sizes)
    return deltas.new_empty(deltas.shape, dtype=box_precision(deltas))


@torch.library.register_fake("fastdet::decode_boxes_backward")
def _fake_backward(grad: Tensor, *inputs: Any) -> Tensor:
    return _fake(*inputs)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.coding = inputs[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple:
    if ctx.needs_input_grad[1]:
        raise RuntimeError("decode_boxes has no gradient for priors: detach them, or use fastdet.ops.reference")
    return _decode_backward(grad, *ctx.saved_tensors, *ctx.coding), *[None] * 6


_decode.register_gradient(_backward, _setup_context)
_decode_backward.refuse_gradient("decode_boxes")
