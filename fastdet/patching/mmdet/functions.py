"""mmcv's ops that are a `torch.autograd.Function`.

`forward` and `backward` are each a route. Ours leaves in `ctx` what mmcv's would have left, so that either `backward`
can follow it, and also `ctx.fastdet`, which holds what only ours needs.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.ops.reference.losses import reduction_number
from fastdet.patching.attention import attend, covers_attention, fills, require_levels, require_samples
from fastdet.patching.coverage import FLOATS, FULL, Uncovered, require, require_number, require_tensor
from fastdet.patching.mmdet.extension import require_if_compiled, taken
from fastdet.patching.pooling import require_bins, require_maps
from fastdet.patching.routes import Route

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}  # as mmcv numbers them
_KERNEL_DTYPES = (*FULL, torch.float16)


def both_passes(
    function: str,
    covers: Callable[..., None],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    helpers: Sequence[str] = (),
    is_needed: Callable[[], bool] = lambda: True,
) -> list[Route]:
    return [
        Route(f"{function}.forward", covers, forward, helpers, is_needed),
        Route(f"{function}.backward", _covers_backward, backward, helpers, is_needed),
    ]


def _covers_backward(ctx: Any, grad_output: Any) -> None:
    require(hasattr(ctx, "fastdet"), "the forward pass ran on the original")


def pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value, value)


def _covers_roi_align(
    ctx: Any,
    input: Any,
    rois: Any,
    output_size: Any,
    spatial_scale: Any,
    sampling_ratio: Any,
    pool_mode: Any,
    aligned: Any,
) -> None:
    require(pool_mode == "avg", "pool_mode is not avg")
    require_maps([input], taken(*_KERNEL_DTYPES))
    require_tensor("rois", rois, (None, 5), taken(input.dtype))
    require_bins(output_size, [spatial_scale], sampling_ratio, aligned)


def _roi_align(
    ctx: Any,
    input: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> Tensor:
    ctx.output_size, ctx.spatial_scale, ctx.sampling_ratio = pair(output_size), spatial_scale, sampling_ratio
    ctx.pool_mode, ctx.aligned, ctx.input_shape, ctx.fastdet = 1, aligned, input.size(), None
    ctx.save_for_backward(rois, input.new_zeros(0), input.new_zeros(0))
    return ops.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, aligned).contiguous()


def _roi_align_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    rois = ctx.saved_tensors[0].to(_precision(grad_output))
    batch, _, *size = ctx.input_shape
    sampling = ctx.sampling_ratio, ctx.aligned, 1.0, False
    (grad,) = torch.ops.fastdet.roi_align_backward(grad_output, rois, [ctx.spatial_scale], batch, size, *sampling)
    return grad, *[None] * 6


def _precision(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _covers_focal_loss(ctx: Any, input: Any, target: Any, gamma: Any, alpha: Any, weight: Any, reduction: Any) -> None:
    require(weight is None, "the classes have weights")  # which leaves the background's undefined
    require(reduction in ("none", "mean", "sum"), "reduction is unknown")
    require_tensor("input", input, (None, None), taken(*_KERNEL_DTYPES))
    require_tensor("target", target, input.shape[:1], (torch.int64,))
    require_number("gamma", float(gamma), 0)
    require_number("alpha", float(alpha), 0, 1)


def _focal_loss(
    ctx: Any, input: Tensor, target: Tensor, gamma: Any, alpha: Any, weight: None, reduction: str
) -> Tensor:
    ctx.gamma, ctx.alpha, ctx.fastdet = float(gamma), float(alpha), None
    ctx.reduction_dict, ctx.reduction = _REDUCTIONS, _REDUCTIONS[reduction]
    ctx.save_for_backward(input, target, input.new_empty(0))
    labels = as_labels(target, input)
    if reduction == "none":
        return ops.sigmoid_focal_loss(input, labels, ctx.alpha, ctx.gamma).to(input.dtype)
    total = ops.sigmoid_focal_loss(input, labels, ctx.alpha, ctx.gamma, "sum")
    total = total.to(input.new_empty(0).sum().dtype)  # mmcv sums with torch, which autocast widens on a GPU only
    return total / len(input) if reduction == "mean" else total


def _focal_loss_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, target, _ = ctx.saved_tensors
    grad = grad_output.to(_precision(input))
    if ctx.reduction == _REDUCTIONS["mean"]:  # over rows
        grad = grad / len(input)
    reduction = reduction_number("none" if ctx.reduction == _REDUCTIONS["none"] else "sum")
    arguments = input, as_labels(target, input), ctx.alpha, ctx.gamma, reduction, None, False
    return torch.ops.fastdet.sigmoid_focal_loss_backward(grad, *arguments)[0], *[None] * 5


def as_labels(target: Tensor, logits: Tensor) -> Tensor:
    """mmcv's kernel takes any label that is no class for background."""
    classes = logits.shape[1]
    return target.masked_fill((target < 0) | (target > classes), classes)


def _covers_attention_function(
    ctx: Any,
    value: Any,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    im2col_step: Any,
) -> None:
    require_tensor("value", value, None, taken(*_KERNEL_DTYPES))
    require_tensor("value_spatial_shapes", value_spatial_shapes, (None, 2), (torch.int64,))
    levels = require_levels(value_spatial_shapes)
    require_tensor("value_level_start_index", value_level_start_index, (levels,), (torch.int64,))
    require_samples(value, sampling_locations, attention_weights, (levels, None), FLOATS)
    is_step = isinstance(im2col_step, int) and im2col_step > 0
    require_if_compiled(
        is_step and len(value) % min(len(value), im2col_step) == 0, "im2col_step does not divide the batch"
    )


def _attention_function(
    ctx: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Any:
    levels = torch.cat([value_spatial_shapes, value_level_start_index[:, None]], 1).tolist()
    shapes, starts = [level[:2] for level in levels], [level[2] for level in levels]
    if not fills(shapes, value) or starts != [0, *accumulate(height * width for height, width in shapes[:-1])]:
        return Uncovered("the levels do not lie one after another in value")
    locations, weights = sampling_locations.type_as(value), attention_weights.type_as(value)
    ctx.im2col_step, ctx.fastdet = im2col_step, [side for shape in shapes for side in shape]
    ctx.save_for_backward(value, value_spatial_shapes, value_level_start_index, locations, weights)
    return ops.deformable_attention(value, shapes, locations, weights)


def _attention_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    value, _, _, *samples = ctx.saved_tensors
    samples = [each.to(_precision(value)) for each in samples]
    grads = torch.ops.fastdet.deformable_attention_backward(grad_output, value, ctx.fastdet, *samples, True)
    return grads[0], None, None, grads[1].type_as(value), grads[2].type_as(value), None


_ATTENTION = "mmcv.ops.multi_scale_deform_attn"
ROUTES = [
    *both_passes("mmcv.ops.roi_align:RoIAlignFunction", _covers_roi_align, _roi_align, _roi_align_backward),
    *both_passes("mmcv.ops.focal_loss:SigmoidFocalLossFunction", _covers_focal_loss, _focal_loss, _focal_loss_backward),
    *both_passes(
        f"{_ATTENTION}:MultiScaleDeformableAttnFunction",
        _covers_attention_function,
        _attention_function,
        _attention_backward,
    ),
    Route(f"{_ATTENTION}:multi_scale_deformable_attn_pytorch", covers_attention, attend),
]
