"""SSD's class and box losses for each prior, with one kernel forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import constant, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.boxes import box_precision

_TENSORS = ("deltas", "logits", "priors", "gt_boxes", "gt_labels", "matches")
_INPUTS = "".join(f"Tensor {name}, " for name in _TENSORS) + "float centre_std, float size_std"

_losses = define(f"multibox_losses({_INPUTS}) -> (Tensor, Tensor)")
_losses_backward = define(
    f"multibox_losses_backward(Tensor class_grads, Tensor box_grads, {_INPUTS}) -> (Tensor, Tensor)"
)


def multibox_losses(
    deltas: Tensor,
    logits: Tensor,
    priors: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    matches: Tensor,
    *,
    stds: tuple[float, float] = (0.1, 0.2),
) -> tuple[Tensor, Tensor]:
    """SSD's class loss and box loss for each prior. Gradients reach `deltas` and `logits`.

    Args:
        deltas: `[B, P, 4]`, float: the centre's offset in prior sizes, then the log of the relative size.
        logits: `[B, P, 1 + classes]`, float, with the background first.
        priors: `[P, 4]` as `(x1, y1, x2, y2)`, float.
        gt_boxes: `[B, G, 4]`, float. Rows that nothing matches are never read.
        gt_labels: `[B, G]` integers, from 0.
        matches: `[B, P]` integers, from `match_priors`: a row of `gt_boxes`, or negative for none.
        stds: The standard deviations by which the target offsets and log sizes are divided.

    Returns:
        The cross-entropy and the Smooth L1, each `[B, P]` in fp32, or fp64 if `deltas` or `logits` is. A prior with no
        box has the background as its class, and a box loss of 0.
    """
    if not has_kernels(deltas):
        return reference.multibox_losses(deltas, logits, priors, gt_boxes, gt_labels, matches, stds=stds)
    dtype = box_precision(deltas, logits)
    return _losses(deltas.to(dtype), logits.to(dtype), constant(priors), constant(gt_boxes), gt_labels, matches, *stds)


@torch.library.register_fake("fastdet::multibox_losses")
def _fake(deltas: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(**dict(zip(_TENSORS, (deltas, *rest), strict=False)))
    return deltas.new_empty(deltas.shape[:2]), deltas.new_empty(deltas.shape[:2])


@torch.library.register_fake("fastdet::multibox_losses_backward")
def _fake_backward(class_grads: Tensor, box_grads: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    require_one_device(class_grads=class_grads, box_grads=box_grads, **dict(zip(_TENSORS, inputs, strict=False)))
    deltas, logits = inputs[:2]
    return deltas.new_empty(deltas.shape), logits.new_empty(logits.shape)


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.stds = inputs[-2:]


def _backward(ctx: Any, class_grads: Tensor, box_grads: Tensor) -> tuple:
    grads = _losses_backward(class_grads, box_grads, *ctx.saved_tensors, *ctx.stds)
    return *grads, *[None] * 6


_losses.register_gradient(_backward, _setup_context)
_losses_backward.refuse_gradient("multibox_losses")
