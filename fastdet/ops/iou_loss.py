"""The GIoU, DIoU and CIoU losses, with one kernel forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops._op import Op
from fastdet.ops._script import script_form
from fastdet.ops.reference.boxes import in_box_precision
from fastdet.ops.reference.losses import MEAN, UNREDUCED, Reduction, expanded, reduction_number

_INPUTS = "Tensor boxes1, Tensor boxes2, int reduction, float eps, Tensor? weight"


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """The generalized IoU loss, `1 - IoU + (hull - union) / hull`, of each pair of boxes. Gradients reach both.

    Args:
        boxes1: `[..., 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: Boxes in the same format. One of the two may broadcast to the other's shape.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of pairs whatever their weights. With no
            pairs it is 0.
        eps: The minimum value of each denominator.
        weight: `[...]`, float or bool, broadcast to the pairs. It multiplies each pair's loss. Where it is 0, loss and
            gradient are 0 whatever the boxes hold.

    Returns:
        `[...]` or a scalar, in fp32, or fp64 if either box is, also under autocast.
    """
    if not has_kernels(boxes1) or torch.onnx.is_in_onnx_export():
        return reference.generalized_box_iou_loss(boxes1, boxes2, reduction, eps, weight=weight)
    return _generalized(boxes1, boxes2, reduction, eps, weight)


@script_form(generalized_box_iou_loss)
def _generalized(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7, weight: Tensor | None = None
) -> Tensor:
    return _generalized_op(*_arguments(boxes1, boxes2, reduction, eps, weight))


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """The distance IoU loss, `1 - IoU + ρ²/c²`, of each pair of boxes. Gradients reach both.

    Args:
        boxes1: `[..., 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: Boxes in the same format. One of the two may broadcast to the other's shape.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of pairs whatever their weights. With no
            pairs it is 0.
        eps: The minimum value of each denominator.
        weight: `[...]`, float or bool, broadcast to the pairs. It multiplies each pair's loss. Where it is 0, loss and
            gradient are 0 whatever the boxes hold.

    Returns:
        `[...]` or a scalar, in fp32, or fp64 if either box is, also under autocast.
    """
    if not has_kernels(boxes1) or torch.onnx.is_in_onnx_export():
        return reference.distance_box_iou_loss(boxes1, boxes2, reduction, eps, weight=weight)
    return _distance(boxes1, boxes2, reduction, eps, weight)


@script_form(distance_box_iou_loss)
def _distance(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7, weight: Tensor | None = None
) -> Tensor:
    return _distance_op(*_arguments(boxes1, boxes2, reduction, eps, weight))


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: Reduction = "none", eps: float = 1e-7, *, weight: Tensor | None = None
) -> Tensor:
    """The complete IoU loss, `1 - IoU + ρ²/c² + αv`, of each pair of boxes. Gradients reach both, with α constant.

    Args:
        boxes1: `[..., 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: Boxes in the same format. One of the two may broadcast to the other's shape.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of pairs whatever their weights. With no
            pairs it is 0.
        eps: The minimum value of each denominator.
        weight: `[...]`, float or bool, broadcast to the pairs. It multiplies each pair's loss. Where it is 0, loss and
            gradient are 0 whatever the boxes hold.

    Returns:
        `[...]` or a scalar, in fp32, or fp64 if either box is, also under autocast.
    """
    if not has_kernels(boxes1) or torch.onnx.is_in_onnx_export():
        return reference.complete_box_iou_loss(boxes1, boxes2, reduction, eps, weight=weight)
    return _complete(boxes1, boxes2, reduction, eps, weight)


@script_form(complete_box_iou_loss)
def _complete(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7, weight: Tensor | None = None
) -> Tensor:
    return _complete_op(*_arguments(boxes1, boxes2, reduction, eps, weight))


def _arguments(
    boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, int, float, Tensor | None]:
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    if boxes1.shape[-1:] == boxes2.shape[-1:]:
        boxes2 = expanded(boxes2, list(boxes1.shape))
        boxes1 = expanded(boxes1, list(boxes2.shape))
    if weight is not None:
        weight = expanded(weight.to(boxes1.dtype), list(boxes1.shape[:-1]))
    return boxes1, boxes2, reduction_number(reduction), eps, weight


def _fake(boxes1: Tensor, boxes2: Tensor, reduction: int, eps: float, weight: Tensor | None) -> Tensor:
    require_one_device(boxes1=boxes1, boxes2=boxes2, weight=weight)
    return boxes1.new_empty(boxes1.shape[:-1] if reduction == UNREDUCED else ())


def _fake_backward(
    grad: Tensor, boxes1: Tensor, boxes2: Tensor, reduction: int, eps: float, weight: Tensor | None, *wants: bool
) -> tuple[Tensor, ...]:
    require_one_device(grad=grad, boxes1=boxes1, boxes2=boxes2, weight=weight)
    return tuple(boxes1.new_empty(boxes1.shape if wanted else (0,)) for wanted in wants)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    boxes1, boxes2, ctx.reduction, ctx.eps, weight = inputs
    ctx.save_for_backward(boxes1, boxes2, weight)


def _define(name: str) -> Op:
    loss = define(f"{name}({_INPUTS}) -> Tensor")
    loss_backward = define(f"{name}_backward(Tensor grad, {_INPUTS}, bool wants1, bool wants2) -> (Tensor, Tensor)")

    def backward(ctx: Any, grad: Tensor) -> tuple:
        boxes1, boxes2, weight = ctx.saved_tensors
        wants1, wants2, _, _, wants_weight = ctx.needs_input_grad
        grad1, grad2 = loss_backward(grad, boxes1, boxes2, ctx.reduction, ctx.eps, weight, wants1, wants2)
        grad_weight = None
        if wants_weight:
            losses = loss(boxes1, boxes2, UNREDUCED, ctx.eps, None)
            grad_weight = torch.where(weight != 0, grad * losses / (weight.numel() if ctx.reduction == MEAN else 1), 0)
        return grad1 if wants1 else None, grad2 if wants2 else None, None, None, grad_weight

    torch.library.register_fake(loss.overload, _fake)
    torch.library.register_fake(loss_backward.overload, _fake_backward)
    loss.register_gradient(backward, _setup_context)
    loss_backward.refuse_gradient(name)
    return loss


_generalized_op = _define("generalized_box_iou_loss")
_distance_op = _define("distance_box_iou_loss")
_complete_op = _define("complete_box_iou_loss")
