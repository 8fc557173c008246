"""The pairwise IoU, GIoU, DIoU and CIoU, as one op."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops._arguments import broadcast_lists, require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops._script import script_form
from fastdet.ops.box_iou_rotated import pairwise_rotated
from fastdet.ops.reference import overlap, rotated  # TorchScript reads a constant only through its module
from fastdet.ops.reference.box_iou import corners, pairwise
from fastdet.ops.reference.box_iou_rotated import from_torchvision, is_rotated
from fastdet.ops.reference.boxes import in_box_precision

_INPUTS = "Tensor boxes1, Tensor boxes2, int kind, float eps"

_overlaps = define(f"box_iou({_INPUTS}) -> Tensor")
_overlaps_backward = define(f"box_iou_backward(Tensor grad, {_INPUTS}, bool wants1, bool wants2) -> (Tensor, Tensor)")


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The IoU of every box of one list with every box of another, or 0 if they share no area. Gradients reach both.

    Args:
        boxes1: `[..., N, 4]` in the format `fmt`, float or integer.
        boxes2: `[..., M, 4]`. The leading dimensions broadcast.
        fmt: `"xyxy"` for two corners, `"xywh"` for the first corner and the size, or `"cxcywh"` for centre and size.
            torchvision's rotated formats, `"cxcywhr"`, `"xywhr"` and `"xyxyxyxy"`, have 5, 5 and 8 columns. They give
            the polygon IoU of `box_iou_rotated`, whose gradient is an error.

    Returns:
        `[..., N, M]`, in fp32, or fp64 if either list is, also under autocast. NaN for a box that is not finite.
    """
    if is_rotated(fmt):
        boxes1, boxes2 = from_torchvision(boxes1, boxes2, fmt)
        return pairwise_rotated(boxes1, boxes2, rotated.POLYGON, 0.0, 0.0)
    boxes1, boxes2 = corners(boxes1, boxes2, fmt)
    return _pairwise(boxes1, boxes2, overlap.IOU, 0.0)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """`IoU - (hull - union) / hull` of every box of one list with every box of another. Gradients reach both.

    Args:
        boxes1: `[..., N, 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: `[..., M, 4]`. The leading dimensions broadcast.

    Returns:
        `[..., N, M]`, in fp32, or fp64 if either list is, also under autocast. NaN for a box that is not finite.
    """
    return _pairwise(boxes1, boxes2, overlap.GENERALIZED, 0.0)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`IoU - ρ²/c²` of every box of one list with every box of another. Gradients reach both.

    Args:
        boxes1: `[..., N, 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: `[..., M, 4]`. The leading dimensions broadcast.
        eps: Added to c², the squared diagonal of the pair's hull.

    Returns:
        `[..., N, M]`, in fp32, or fp64 if either list is, also under autocast. NaN for a box that is not finite.
    """
    return _pairwise(boxes1, boxes2, overlap.DISTANCE, eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`IoU - ρ²/c² - αv` of every box of one list with every box of another. Gradients reach both, with α constant.

    Args:
        boxes1: `[..., N, 4]` as `(x1, y1, x2, y2)`, float or integer.
        boxes2: `[..., M, 4]`. The leading dimensions broadcast.
        eps: Added to c², the squared diagonal of the pair's hull, and to α's denominator.

    Returns:
        `[..., N, M]`, in fp32, or fp64 if either list is, also under autocast. NaN for a box that is not finite.
    """
    return _pairwise(boxes1, boxes2, overlap.COMPLETE, eps)


def _pairwise(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript would compile a condition joined to this one
        if not has_kernels(boxes1) or torch.onnx.is_in_onnx_export():
            return pairwise(boxes1, boxes2, kind, eps)
    boxes1, boxes2 = in_box_precision(boxes1, boxes2)
    boxes1, boxes2 = broadcast_lists(boxes1, boxes2)
    return _overlaps(boxes1, boxes2, kind, eps)


script_form(_pairwise)(_pairwise)  # which is compiled as it stands, if this torch can


@torch.library.register_fake("fastdet::box_iou")
def _fake(boxes1: Tensor, boxes2: Tensor, kind: int, eps: float) -> Tensor:
    require_one_device(boxes1=boxes1, boxes2=boxes2)
    return boxes1.new_empty((*boxes1.shape[:-1], boxes2.shape[-2]))


@torch.library.register_fake("fastdet::box_iou_backward")
def _fake_backward(
    grad: Tensor, boxes1: Tensor, boxes2: Tensor, kind: int, eps: float, wants1: bool, wants2: bool
) -> tuple[Tensor, Tensor]:
    require_one_device(grad=grad, boxes1=boxes1, boxes2=boxes2)
    return boxes1.new_empty(boxes1.shape if wants1 else (0,)), boxes2.new_empty(boxes2.shape if wants2 else (0,))


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    boxes1, boxes2, ctx.kind, ctx.eps = inputs
    ctx.save_for_backward(boxes1, boxes2)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    wants1, wants2, _, _ = ctx.needs_input_grad
    grad1, grad2 = _overlaps_backward(grad, *ctx.saved_tensors, ctx.kind, ctx.eps, wants1, wants2)
    return grad1 if wants1 else None, grad2 if wants2 else None, None, None


_overlaps.register_gradient(_backward, _setup_context)
_overlaps_backward.refuse_gradient("box_iou")
