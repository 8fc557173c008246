"""RoIAlign in plain PyTorch. Averaging bilinear samples on a grid is separable, so each axis has its own weights."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from fastdet.ops._feature_maps import as_pair, is_channels_last, memory_format, promoted
from fastdet.ops._rois import as_rois


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Averages bilinear samples of `input` over each bin of each box, giving `[K, C, height, width]`."""
    rois = as_rois(boxes, input, "boxes").detach()
    height, width = as_pair(output_size, "output_size")
    index = rois[:, 0]
    padding = index == -1
    in_batch = (index >= 0) & (index < len(input))
    if input.device.type == "cpu" and (index.isfinite() & ~in_batch & ~padding).any():
        raise ValueError(f"boxes has a batch index outside the batch of {len(input)}")
    valid = in_batch & rois.isfinite().all(dim=1)

    x1, y1, x2, y2 = (rois[valid, 1:] * spatial_scale - 0.5 * aligned).unbind(dim=1)
    rows = _axis_weights(y1, y2, height, input.shape[2], sampling_ratio, aligned)
    columns = _axis_weights(x1, x2, width, input.shape[3], sampling_ratio, aligned)
    output = input.new_zeros(len(rois), input.shape[1], height, width)
    output[valid] = _pool(input.to(rois.dtype), index[valid].long(), rows, columns).to(input.dtype)
    output[~valid & ~padding] = math.nan
    return output.contiguous(memory_format=memory_format(is_channels_last([input])))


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
    """`roi_align` of each RoI on the pyramid level that suits its size."""
    features = promoted(features, "features")
    rois = as_rois(rois, features[0], "rois").detach()
    size = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt() / finest_scale + 1e-6
    # The clamped floor of log2(size), by comparisons, which every device rounds alike.
    levels = (size[:, None] >= rois.new_tensor([2.0**level for level in range(1, len(features))])).sum(dim=1)
    output = features[0].new_zeros(len(rois), features[0].shape[1], *as_pair(output_size, "output_size"))
    for level, (feature, stride) in enumerate(zip(features, strides, strict=True)):
        here = levels == level
        output[here] = roi_align(feature, rois[here], output_size, 1 / stride, sampling_ratio, aligned)
    return output.contiguous(memory_format=memory_format(is_channels_last(features)))


def _axis_weights(start: Tensor, end: Tensor, bins: int, size: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """The weight `[K, bins, size]` of each pixel in each bin along one axis."""
    weights = start.new_zeros(len(start), bins, size)
    if weights.numel() == 0:
        return weights
    length = end - start if aligned else (end - start).clamp(min=1)
    bin_size = (length / bins)[:, None, None]
    bin_start = start[:, None, None] + torch.arange(bins, device=start.device)[:, None] * bin_size
    if sampling_ratio > 0:
        samples = torch.full_like(bin_size, sampling_ratio)
        steps = torch.arange(sampling_ratio, device=start.device)
    else:
        # A huge RoI has any number of samples, but they lie over half a pixel apart: list those that reach the map.
        samples = bin_size.ceil()
        first = ((-1 - bin_start) * (samples / bin_size) - 1).floor().clamp(min=0)
        steps = first + torch.arange(2 * size + 6, device=start.device)
    position = bin_start + (steps + 0.5) * bin_size / samples
    counts = (steps < samples) & (position >= -1) & (position <= size)
    position = torch.where(counts, position, 0).clamp(0, size - 1)
    share = torch.where(counts, 1 / samples, 0)
    low, fraction = position.long(), position.frac()
    weights.scatter_add_(2, low, share * (1 - fraction))
    return weights.scatter_add_(2, (low + 1).clamp(max=size - 1), share * fraction)


def _pool(input: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ input[images] @ columns.T` over the non-zero weights, so a NaN pixel reaches only the bins it is in."""
    # Adding an empty sum of the input keeps it in the autograd graph when no RoI touches it.
    pooled = input.new_zeros(len(images), rows.shape[1], columns.shape[1], input.shape[1]) + input[:0].sum()
    for (y_weight, y), (x_weight, x) in product(_taps(rows), _taps(columns)):
        weight = (y_weight[:, :, None] * x_weight[:, None, :])[..., None]
        pixels = input[images[:, None, None], :, y[:, :, None], x[:, None, :]]
        pooled = pooled + torch.where(weight > 0, weight * pixels, 0)
    return pooled.permute(0, 3, 1, 2)


def _taps(weights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each bin's largest weight and its pixel, both `[K, bins]`, then its second largest, until all are zero."""
    most = int((weights > 0).sum(dim=2).max()) if weights.numel() else 0
    values, pixels = weights.topk(most, dim=2)
    return list(zip(values.unbind(dim=2), pixels.unbind(dim=2), strict=True))
