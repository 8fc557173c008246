"""Multi-scale deformable attention, with a deterministic backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.boxes import box_precision
from fastdet.ops.reference.deformable_attention import level_sides

_attend = define("deformable_attention(Tensor value, SymInt[] shapes, Tensor locations, Tensor weights) -> Tensor")
_attend_backward = define(
    "deformable_attention_backward(Tensor grad, Tensor value, SymInt[] shapes, Tensor locations, Tensor weights, "
    "bool wants_value) -> (Tensor, Tensor, Tensor)"
)


def deformable_attention(value: Tensor, shapes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from every level (Zhu et al., 2021).

    Samples are those of `F.grid_sample` with zeros outside and `align_corners=False`. All three tensors get gradients.

    Args:
        value: `[B, S, H, D]`, float: `H` heads of `D` channels for the `S` pixels of all levels, level by level and
            row by row.
        shapes: The `(height, width)` of each of the `L` levels, as Python integers, so that nothing is read from the
            device.
        locations: `[B, Q, H, L, P, 2]`, float: the `(x, y)` of `P` points on each level. A map spans 0 to 1.
        weights: `[B, Q, H, L, P]`, float. They are used as given, with no softmax.

    Returns:
        `[B, Q, H·D]` in the dtype of `value`, also under autocast. The arithmetic is fp32, or fp64 if `value` is.
    """
    if not has_kernels(value) or torch.onnx.is_in_onnx_export():
        return reference.deformable_attention(value, shapes, locations, weights)
    dtype = box_precision(value)
    locations, weights = (x.to(dtype) if x.is_floating_point() else x for x in (locations, weights))
    return _attend(value, level_sides(shapes), locations, weights)


@torch.library.register_fake("fastdet::deformable_attention")
def _fake(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor) -> Tensor:
    require_one_device(value=value, locations=locations, weights=weights)
    return value.new_empty(value.shape[0], locations.shape[1], value.shape[2] * value.shape[3])


@torch.library.register_fake("fastdet::deformable_attention_backward")
def _fake_backward(
    grad: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, wants_value: bool
) -> tuple[Tensor, Tensor, Tensor]:
    require_one_device(grad=grad, value=value, locations=locations, weights=weights)
    grad_value = value.new_empty(value.shape if wants_value else (0,))
    return grad_value, locations.new_empty(locations.shape), weights.new_empty(weights.shape)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    value, ctx.shapes, locations, weights = inputs
    ctx.save_for_backward(value, locations, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    value, locations, weights = ctx.saved_tensors
    wants_value = ctx.needs_input_grad[0]
    grad_value, grad_locations, grad_weights = _attend_backward(
        grad, value, ctx.shapes, locations, weights, wants_value
    )
    return grad_value if wants_value else None, None, grad_locations, grad_weights


_attend.register_gradient(_backward, _setup_context)
_attend_backward.refuse_gradient("deformable_attention")
