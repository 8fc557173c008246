"""From true boxes to the deltas that a network should predict."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import floating, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.boxes import box_precision

_encode = define("encode_boxes(Tensor boxes, Tensor priors, float centre_std, float size_std) -> Tensor")


def encode_boxes(boxes: Tensor, priors: Tensor, *, stds: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    """The deltas that `decode_boxes` turns into `boxes`. They are targets, so asking for their gradient is an error.

    Args:
        boxes: `[B, N, 4]` or `[N, 4]` as `(x1, y1, x2, y2)`, float or integer.
        priors: `[N, 4]`, or the shape of `boxes`.
        stds: What the offsets and the logs are divided by. Both are positive.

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


def _backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError("encode_boxes has no gradient: detach boxes and priors, or use fastdet.ops.reference")


_encode.register_gradient(_backward)
