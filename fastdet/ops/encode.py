"""Encodes ground-truth boxes as the deltas that a network should predict."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import floating, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.boxes import box_precision

_encode = define("encode_boxes(Tensor boxes, Tensor priors, float centre_std, float size_std) -> Tensor")


def encode_boxes(boxes: Tensor, priors: Tensor, *, stds: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    """The deltas that `decode_boxes` turns into `boxes`. Gradients reach both arguments.

    Args:
        boxes: `[B, N, 4]` or `[N, 4]` as `(x1, y1, x2, y2)`, float or integer.
        priors: `[N, 4]`, or the shape of `boxes`.
        stds: The standard deviations by which the offsets and the log sizes are divided. Both are positive.

    Returns:
        The shape of `boxes`: the centre's offset in prior sizes, then the log of the relative size. It is fp32, or fp64
        if either argument is.
    """
    if not has_kernels(boxes):
        return reference.encode_boxes(boxes, priors, stds=stds)
    return _encode(floating(boxes), floating(priors), *stds)


@torch.library.register_fake("fastdet::encode_boxes")
def _fake(boxes: Tensor, priors: Tensor, *stds: float) -> Tensor:
    require_one_device(boxes=boxes, priors=priors)
    return boxes.new_empty(boxes.shape, dtype=box_precision(boxes, priors))


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output)
    ctx.stds = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple:
    """In torch's own ops, since targets seldom need a gradient."""
    boxes, priors, deltas = ctx.saved_tensors
    sizes, prior_sizes = (x[..., 2:].to(grad.dtype) - x[..., :2].to(grad.dtype) for x in (boxes, priors))
    by_shift, by_log = grad[..., :2] / (2 * ctx.stds[0] * prior_sizes), grad[..., 2:] / ctx.stds[1]
    by_size, by_prior_size = by_log / sizes, -(grad[..., :2] * deltas[..., :2] + by_log) / prior_sizes
    grad_boxes = torch.cat([by_shift - by_size, by_shift + by_size], -1)
    grad_priors = torch.cat([-by_shift - by_prior_size, by_prior_size - by_shift], -1).sum_to_size(priors.shape)
    return grad_boxes.to(boxes.dtype), grad_priors.to(priors.dtype), None, None


_encode.register_gradient(_backward, _setup_context)
