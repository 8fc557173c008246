"""The overlaps of rotated boxes, and the ProbIoU loss."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import broadcast_lists, choice, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops._script import script_form
from fastdet.ops.reference import rotated
from fastdet.ops.reference.box_iou_rotated import overlap_loss
from fastdet.ops.reference.boxes import in_box_precision
from fastdet.ops.reference.losses import Reduction
from fastdet.ops.reference.rotated import EPS, KINDS, OverlapKind

_INPUTS = "Tensor boxes1, Tensor boxes2, int kind, float eps, float added_variance"

_overlaps = define(f"box_iou_rotated({_INPUTS}) -> Tensor")
_overlaps_backward = define(
    f"box_iou_rotated_backward(Tensor grad, {_INPUTS}, bool wants1, bool wants2) -> (Tensor, Tensor)"
)


def box_iou_rotated(
    boxes1: Tensor,
    boxes2: Tensor,
    *,
    kind: OverlapKind = "polygon",
    aligned: bool = False,
    eps: float = EPS,
    added_variance: float = 0.0,
) -> Tensor:
    """The overlap of every rotated box of one list with every box of another. It is 0 for a box with no area.

    Args:
        boxes1: `[..., N, 5]` as `(cx, cy, w, h, angle)`, float or integer. The angle is in radians, and turns the x
            axis towards the y axis.
        boxes2: `[..., M, 5]`. The leading dimensions broadcast.
        kind: `"polygon"` for the IoU of the two rectangles, whose gradient is an error, or `"probiou"`, whose gradient
            reaches both lists.
        aligned: Compares each box only with the one in the same row. Both are then `[..., 5]`, and broadcast.
        eps: Keeps ProbIoU's denominators and its root from 0.
        added_variance: ProbIoU adds it to each box's variances, `w² / 12` and `h² / 12`.

    Returns:
        `[..., N, M]`, or `[...]` if `aligned`, in fp32, or fp64 if either list is, also under autocast. NaN for a box
        that is not finite.
    """
    number = choice("kind", kind, KINDS)
    if not aligned:
        return pairwise_rotated(boxes1, boxes2, number, eps, added_variance)
    for name, boxes in (("boxes1", boxes1), ("boxes2", boxes2)):
        if boxes.shape[-1:] != (5,):
            raise ValueError(f"{name} must have shape [..., 5], got {list(boxes.shape)}")
    return pairwise_rotated(boxes1.unsqueeze(-2), boxes2.unsqueeze(-2), number, eps, added_variance).squeeze((-2, -1))


def probiou_loss(
    boxes1: Tensor,
    boxes2: Tensor,
    reduction: Reduction = "none",
    eps: float = EPS,
    *,
    weight: Tensor | None = None,
    added_variance: float = 0.0,
) -> Tensor:
    """`1 - ProbIoU` of each pair of rotated boxes. Gradients reach both.

    Args:
        boxes1: `[..., 5]` as `(cx, cy, w, h, angle)`, float or integer.
        boxes2: Boxes in the same format. The two broadcast.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the number of pairs whatever their weights. With no
            pairs it is 0.
        eps: As for `box_iou_rotated`.
        weight: `[...]`, float or bool, broadcast to the pairs. It multiplies each pair's loss. Where it is 0, loss and
            gradient are 0 whatever the boxes hold.
        added_variance: As for `box_iou_rotated`.

    Returns:
        `[...]` or a scalar, in fp32, or fp64 if either box is, also under autocast.
    """
    if not has_kernels(boxes1):
        return reference.probiou_loss(boxes1, boxes2, reduction, eps, weight=weight, added_variance=added_variance)
    overlaps = box_iou_rotated(boxes1, boxes2, kind="probiou", aligned=True, eps=eps, added_variance=added_variance)
    return overlap_loss(overlaps, reduction, weight)


def pairwise_rotated(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float, added_variance: float) -> Tensor:
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript would compile a condition joined to this one
        if not has_kernels(boxes1):
            return rotated.overlap(kind, boxes1.unsqueeze(-2), boxes2.unsqueeze(-3), eps, added_variance)
    boxes1, boxes2 = broadcast_lists(boxes1, boxes2)
    return _overlaps(boxes1, boxes2, kind, eps, added_variance)


script_form(pairwise_rotated)(pairwise_rotated)  # which is compiled as it stands, if this torch can


@torch.library.register_fake("fastdet::box_iou_rotated")
def _fake(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float, added_variance: float) -> Tensor:
    require_one_device(boxes1=boxes1, boxes2=boxes2)
    return boxes1.new_empty((*boxes1.shape[:-1], boxes2.shape[-2]))


@torch.library.register_fake("fastdet::box_iou_rotated_backward")
def _fake_backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    require_one_device(grad=grad, boxes1=boxes1, boxes2=boxes2)
    *_, wants1, wants2 = options
    return boxes1.new_empty(boxes1.shape if wants1 else (0,)), boxes2.new_empty(boxes2.shape if wants2 else (0,))


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    boxes1, boxes2, *ctx.options = inputs
    ctx.save_for_backward(boxes1, boxes2)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    wants1, wants2 = ctx.needs_input_grad[:2]
    grad1, grad2 = _overlaps_backward(grad, *ctx.saved_tensors, *ctx.options, wants1, wants2)
    return grad1 if wants1 else None, grad2 if wants2 else None, None, None, None


_overlaps.register_gradient(_backward, _setup_context)
_overlaps_backward.refuse_gradient("box_iou_rotated")
