"""RoIAlign of rotated boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._feature_maps import as_pair, empty_map, is_channels_last
from fastdet.ops._library import define, has_kernels
from fastdet.ops._rois import as_rois

_align = define(
    "roi_align_rotated(Tensor input, Tensor rois, float spatial_scale, SymInt height, SymInt width, "
    "int sampling_ratio, bool aligned) -> Tensor"
)
_align_backward = define(
    "roi_align_rotated_backward(Tensor grad, Tensor rois, float spatial_scale, SymInt batch, SymInt height, "
    "SymInt width, int sampling_ratio, bool aligned, bool channels_last) -> Tensor"
)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Tensor:
    """Cuts each rotated box into bins, and averages bilinear samples of `input` over each. Only `input` has a gradient.

    Args:
        input: `[N, C, H, W]`, float, with any strides.
        rois: `[K, 6]` float rows of `(batch index, cx, cy, w, h, angle)`, or one `[L, 5]` tensor for each image. The
            angle is in radians, and turns the x axis towards the y axis. Batch index -1 marks padding, which gives
            zeros.
        output_size: The number of bins: an int or `(height, width)`, along the box's own `h` and `w`.
        spatial_scale: The factor that scales box coordinates to the feature map's.
        sampling_ratio: Samples along each side of a bin. If not positive, the bin's side in pixels, rounded up.
        aligned: Subtracts 0.5 from map coordinates, which puts pixel centres at halves. Without it, a box is at least
            one pixel wide and high.

    Returns:
        `[K, C, height, width]` in `input`'s dtype and layout (NCHW or channels_last). NaN for a row that is not finite,
        or whose index is outside the batch.
    """
    if not has_kernels(input):
        return reference.roi_align_rotated(input, rois, output_size, spatial_scale, sampling_ratio, aligned)
    height, width = as_pair(output_size, "output_size")
    rows = as_rois(rois, input, "rois", 5).detach()
    return _align(input, rows, spatial_scale, height, width, sampling_ratio, aligned)


@torch.library.register_fake("fastdet::roi_align_rotated")
def _fake(input: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, *sampling: object) -> Tensor:
    require_one_device(input=input, rois=rois)
    return empty_map(input, (rois.shape[0], input.shape[1], height, width), is_channels_last([input]))


@torch.library.register_fake("fastdet::roi_align_rotated_backward")
def _fake_backward(
    grad: Tensor, rois: Tensor, spatial_scale: float, batch: int, height: int, width: int, *options: Any
) -> Tensor:
    require_one_device(grad=grad, rois=rois)
    return empty_map(grad, (batch, grad.shape[1], height, width), channels_last=options[-1])


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    input, rois, spatial_scale, _, _, *sampling = inputs
    ctx.save_for_backward(rois)
    ctx.arguments = (spatial_scale, input.shape[0], *input.shape[2:], *sampling, is_channels_last([input]))


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return _align_backward(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 6


def _setup_second_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    grad, rois, spatial_scale, _, _, _, *sampling, _ = inputs
    ctx.save_for_backward(rois)
    ctx.arguments = (spatial_scale, *grad.shape[2:], *sampling)


def _second_backward(ctx: Any, grad: Tensor) -> tuple:
    # The op is linear, so the backward of its backward is the op itself.
    return _align(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 8


_align.register_gradient(_backward, _setup_context)
_align_backward.register_gradient(_second_backward, _setup_second_context)
