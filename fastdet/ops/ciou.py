"""The complete IoU loss, as one kernel each way."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import choice, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.ciou import Reduction

_UNREDUCED, _MEAN = 0, 1

_loss = define(
    "complete_box_iou_loss(Tensor boxes1, Tensor boxes2, int reduction, float eps, Tensor? weight) -> Tensor"
)
_loss_backward = define(
    "complete_box_iou_loss_backward(Tensor grad, Tensor boxes1, Tensor boxes2, int reduction, float eps, "
    "Tensor? weight, bool wants1, bool wants2) -> (Tensor, Tensor)"
)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """The complete IoU loss, `1 - IoU + ρ²/c² + αv`, of each pair of boxes. Gradients reach both, with α constant.

    Args:
        boxes1: `[..., 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: The same. One of the two may broadcast to the other's shape.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of pairs whatever their weights. With no
            pairs it is 0.
        eps: A floor under each denominator.
        weight: `[...]`, float or bool, broadcast to the pairs. It multiplies each pair's loss. Where it is 0, loss and
            gradient are 0 whatever the boxes hold.

    Returns:
        `[...]` or a scalar, in fp32, or fp64 if either box is, also under autocast.
    """
    number = choice("reduction", reduction, ("none", "mean", "sum"))
    if not has_kernels(boxes1):
        return reference.complete_box_iou_loss(boxes1, boxes2, reduction, eps, weight=weight)
    dtype = box_precision(boxes1, boxes2)
    boxes1, boxes2 = boxes1.to(dtype), boxes2.to(dtype)
    if boxes1.shape[-1:] == boxes2.shape[-1:]:
        boxes2 = _expanded(boxes2, boxes1.shape)
        boxes1 = _expanded(boxes1, boxes2.shape)
    if weight is not None:
        weight = _expanded(weight.to(dtype), boxes1.shape[:-1])
    return _loss(boxes1, boxes2, number, eps, weight)


def _expanded(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Broadcast to `shape` where that is possible. The op refuses a tensor that keeps another shape."""
    if tensor.dim() > len(shape) or tensor.shape == shape:
        return tensor
    fits = all(own == size or own == 1 for own, size in zip(tensor.shape[::-1], shape[::-1], strict=False))
    return tensor.expand(shape) if fits else tensor


@torch.library.register_fake("fastdet::complete_box_iou_loss")
def _fake(boxes1: Tensor, boxes2: Tensor, reduction: int, eps: float, weight: Tensor | None) -> Tensor:
    require_one_device(boxes1=boxes1, boxes2=boxes2, weight=weight)
    return boxes1.new_empty(boxes1.shape[:-1] if reduction == _UNREDUCED else ())


@torch.library.register_fake("fastdet::complete_box_iou_loss_backward")
def _fake_backward(
    grad: Tensor, boxes1: Tensor, boxes2: Tensor, reduction: int, eps: float, weight: Tensor | None, *wants: bool
) -> tuple[Tensor, ...]:
    require_one_device(grad=grad, boxes1=boxes1, boxes2=boxes2, weight=weight)
    return tuple(boxes1.new_empty(boxes1.shape if wanted else (0,)) for wanted in wants)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    boxes1, boxes2, ctx.reduction, ctx.eps, weight = inputs
    ctx.save_for_backward(boxes1, boxes2, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    boxes1, boxes2, weight = ctx.saved_tensors
    wants1, wants2, _, _, wants_weight = ctx.needs_input_grad
    grad1, grad2 = _loss_backward(grad, boxes1, boxes2, ctx.reduction, ctx.eps, weight, wants1, wants2)
    grad_weight = None
    if wants_weight:
        losses = _loss(boxes1, boxes2, _UNREDUCED, ctx.eps, None)
        grad_weight = torch.where(weight != 0, grad * losses / (weight.numel() if ctx.reduction == _MEAN else 1), 0)
    return grad1 if wants1 else None, grad2 if wants2 else None, None, None, grad_weight


_loss.register_gradient(_backward, _setup_context)
_loss_backward.refuse_gradient("complete_box_iou_loss")
