"""RoIAlign of rotated boxes in plain PyTorch, a RoI at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.ops._feature_maps import as_pair, is_channels_last, memory_format
from fastdet.ops._rois import as_rois
from fastdet.ops.reference.rotated import LIMIT

_MAX_SIDE = 2**22  # of a map, and of a RoI on it


def roi_align_rotated(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Tensor:
    """See `fastdet.ops.roi_align_rotated`."""
    rois = as_rois(rois, input, "rois", 5).detach()
    bins = as_pair(output_size, "output_size")
    index, boxes, angles = rois[:, 0], rois[:, 1:5] * spatial_scale, rois[:, 5]
    valid = (index >= 0) & (index < len(input)) & (boxes.abs() < _MAX_SIDE).all(1) & (angles.abs() < LIMIT)
    maps = input.to(rois.dtype)
    # Adding an empty sum of the input keeps it in the autograd graph when no RoI touches it.
    output = maps.new_zeros(len(rois), input.shape[1], *bins) + maps[:0].sum()
    output[~valid & (index != -1)] = torch.nan
    for row in valid.nonzero()[:, 0] if input.numel() else []:
        output[row] = _pool(maps[int(index[row])], boxes[row], angles[row], bins, sampling_ratio, aligned)
    return output.to(input.dtype).contiguous(memory_format=memory_format(is_channels_last([input])))


def _pool(image: Tensor, box: Tensor, angle: Tensor, bins: tuple[int, int], ratio: int, aligned: bool) -> Tensor:
    channels, height, width = image.shape
    (x, y), sides = box[:2] - 0.5 * aligned, box[2:] if aligned else box[2:].clamp(min=1)
    cos, sin = angle.cos(), angle.sin()
    reach = height + width + 8  # of the map's origin, within which every sample that counts lies
    u, columns, across = _samples(sides[0], bins[1], ratio, -(cos * x + sin * y), reach)
    v, rows, down = _samples(sides[1], bins[0], ratio, -(cos * y - sin * x), reach)
    xs, ys = x + (cos * u - sin * v[:, None]), y + (sin * u + cos * v[:, None])
    counts = (xs >= -1) & (xs <= width) & (ys >= -1) & (ys <= height)
    xs, ys = xs[counts].clamp(0, width - 1), ys[counts].clamp(0, height - 1)
    left, right, top, bottom = xs.long(), xs.ceil().long(), ys.long(), ys.ceil().long()
    upper, lower = (image[:, row, left] * (1 - xs.frac()) + image[:, row, right] * xs.frac() for row in (top, bottom))
    samples = (upper * (1 - ys.frac()) + lower * ys.frac()) / max(across * down, 1)
    places = (rows[:, None] * bins[1] + columns)[counts]
    return image.new_zeros(channels, bins[0] * bins[1]).index_add(1, places, samples).view(channels, *bins)


def _samples(length: Tensor, bins: int, ratio: int, near: Tensor, reach: int) -> tuple[Tensor, Tensor, int]:
    """Along one axis, the offsets and bins of the samples within `reach` of offset `near`, and each bin's count."""
    per_bin = ratio if ratio > 0 else max(int((length / bins).ceil()), 0)
    count = per_bin * bins
    samples = torch.arange(count, device=length.device)
    offsets = (2 * samples + 1 - count) * (length / max(count, 1) / 2)
    is_near = (offsets - near).abs() <= reach
    return offsets[is_near], samples[is_near] // max(per_bin, 1), per_bin
