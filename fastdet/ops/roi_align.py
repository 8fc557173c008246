"""RoIAlign on one feature map or on a pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.ops import reference
from fastdet.ops._feature_maps import as_pair, empty_map, is_channels_last, promoted
from fastdet.ops._library import define, has_kernels
from fastdet.ops._rois import as_rois
from fastdet.ops._script import script_form

BroadcastingList2 = list  # TorchScript reads this name as "one value or two"

_align = define(
    "roi_align(Tensor input, Tensor boxes, float spatial_scale, SymInt height, SymInt width, int sampling_ratio, "
    "bool aligned) -> Tensor"
)
_align_levels = define(
    "multiscale_roi_align(Tensor[] features, Tensor rois, float[] scales, SymInt height, SymInt width, "
    "int sampling_ratio, bool aligned, float finest_scale) -> Tensor"
)
# Serves both: `sizes` holds each level's height and width.
_align_backward = define(
    "roi_align_backward(Tensor grad, Tensor rois, float[] scales, SymInt batch, SymInt[] sizes, int sampling_ratio, "
    "bool aligned, float finest_scale, bool channels_last) -> Tensor[]"
)


@torch.fx.wrap  # a leaf when tracing, as torchvision's is
def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Cuts each box into bins, and averages bilinear samples of `input` over each. Only `input` has a gradient.

    Args:
        input: `[N, C, H, W]`, float, with any strides.
        boxes: `[K, 5]` float rows of `(batch index, x1, y1, x2, y2)`, or one `[L, 4]` tensor for each image. Batch
            index -1 marks padding, which gives zeros.
        output_size: The number of bins: an int or `(height, width)`.
        spatial_scale: The factor that scales box coordinates to the feature map's.
        sampling_ratio: Samples along each side of a bin. If not positive, the bin's side in pixels, rounded up.
        aligned: Subtracts 0.5 from map coordinates, which puts pixel centres at halves. Without it, a box is at least
            one pixel wide and high.

    Returns:
        `[K, C, height, width]` in `input`'s dtype and layout (NCHW or channels_last).
    """
    if not has_kernels(input):
        return reference.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
    height, width = as_pair(output_size, "output_size")
    rois = as_rois(boxes, input, "boxes")
    return _align(input, rois, spatial_scale, height, width, sampling_ratio, aligned)


@script_form(roi_align)
def _scriptable_roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    height, width = output_size
    return _align(input, as_rois(boxes, input, "boxes"), spatial_scale, height, width, sampling_ratio, aligned)


def multiscale_roi_align(
    features: Sequence[Tensor],
    rois: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    strides: Sequence[float],
    *,
    sampling_ratio: int = -1,
    aligned: bool = True,
    finest_scale: float = 56,
) -> Tensor:
    """`roi_align` of each box on the level of a pyramid that suits its size.

    Args:
        features: The levels from fine to coarse, each `[N, C, Hᵢ, Wᵢ]`, float. Dtypes are promoted as by `torch.cat`.
        rois: As the `boxes` of `roi_align`.
        output_size: The number of bins: an int or `(height, width)`.
        strides: For each level, the side of its pixels in the boxes' coordinates.
        sampling_ratio: As for `roi_align`.
        aligned: As for `roi_align`, but on by default.
        finest_scale: A box's level is `floor(log2(sqrt(area) / finest_scale + 1e-6))`, clamped to those given.

    Returns:
        `[K, C, height, width]` in the features' dtype and layout (NCHW or channels_last).
    """
    features = promoted(features, "features")
    if len(strides) != len(features) or any(not stride > 0 for stride in strides):
        raise ValueError(f"strides must hold one positive number for each of {len(features)} features, got {strides}")
    if not has_kernels(features[0]):
        return reference.multiscale_roi_align(
            features,
            rois,
            output_size,
            strides,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            finest_scale=finest_scale,
        )
    height, width = as_pair(output_size, "output_size")
    rois, scales = as_rois(rois, features[0], "rois"), [1 / stride for stride in strides]
    return _align_levels(features, rois, scales, height, width, sampling_ratio, aligned, finest_scale)


class RoIAlign(nn.Module):
    """`roi_align` as a module, with the arguments and attributes of torchvision's.

    `output_size`, `spatial_scale`, `sampling_ratio` and `aligned` are as for `roi_align`.
    """

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        """Pools `input`, `[N, C, H, W]`, to `[K, C, height, width]`. `rois` are the `boxes` of `roi_align`."""
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)

    def extra_repr(self) -> str:
        """The arguments, for printing."""
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


@torch.library.register_fake("fastdet::multiscale_roi_align")
def _fake_multiscale(
    features: list[Tensor], rois: Tensor, scales: list[float], height: int, width: int, *sampling: object
) -> Tensor:
    return empty_map(features[0], (rois.shape[0], features[0].shape[1], height, width), is_channels_last(features))


@torch.library.register_fake("fastdet::roi_align")
def _fake(input: Tensor, boxes: Tensor, spatial_scale: float, height: int, width: int, *sampling: object) -> Tensor:
    return _fake_multiscale([input], boxes, [spatial_scale], height, width)


@torch.library.register_fake("fastdet::roi_align_backward")
def _fake_backward(
    grad: Tensor, rois: Tensor, scales: list[float], batch: int, sizes: list[int], *options: Any
) -> list[Tensor]:
    shapes = [(batch, grad.shape[1], *sizes[i : i + 2]) for i in range(0, len(sizes), 2)]
    return [empty_map(grad, shape, channels_last=options[-1]) for shape in shapes]


def _setup_multiscale_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    features, rois, scales, _, _, *sampling = inputs
    sizes = [size for x in features for size in x.shape[2:]]
    ctx.save_for_backward(rois)
    ctx.arguments = (scales, features[0].shape[0], sizes, *sampling, is_channels_last(features))


def _multiscale_backward(ctx: Any, grad: Tensor) -> tuple:
    return _align_backward(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 7


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    input, boxes, spatial_scale, *rest = inputs
    _setup_multiscale_context(ctx, ([input], boxes, [spatial_scale], *rest, 1.0), output)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return _multiscale_backward(ctx, grad)[0][0], *[None] * 6


def _setup_second_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    grad, rois, scales, _, _, *sampling, _ = inputs
    ctx.save_for_backward(rois)
    ctx.arguments = (scales, *grad.shape[2:], *sampling)


def _second_backward(ctx: Any, grads: list[Tensor]) -> tuple:
    # The op is linear, so the backward of its backward is the op itself.
    return _align_levels(grads, *ctx.saved_tensors, *ctx.arguments), *[None] * 8


_align.register_gradient(_backward, _setup_context)
_align_levels.register_gradient(_multiscale_backward, _setup_multiscale_context)
_align_backward.register_gradient(_second_backward, _setup_second_context)
