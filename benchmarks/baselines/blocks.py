"""fastdet's fused blocks, layer by layer."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn


def dilated_chain(chain: Any, features: Tensor) -> Tensor:
    """Runs the `BatchNorm2d` and `Conv2d` children of a `DilatedConvChain` themselves."""
    for layer in chain.layers:
        hidden = layer.conv1(layer.norm1(features).relu_())
        features = torch.cat([features, layer.conv2(layer.norm2(hidden).relu_())], dim=1)
    return chain.project(features)


def upsample_concat(maps: Sequence[Tensor]) -> Tensor:
    first, *rest = maps
    return torch.cat([first, *(F.interpolate(x, size=first.shape[2:], mode="bilinear") for x in rest)], dim=1)


def reduce_then_upsample(maps: Sequence[Tensor], conv: nn.Conv2d) -> Tensor:
    """`conv(upsample_concat(maps))` for a 1×1 `conv`, applied to each map while it is still small."""
    weights = conv.weight.split([x.shape[1] for x in maps], dim=1)
    total = F.conv2d(maps[0], weights[0], conv.bias)
    for x, weight in zip(maps[1:], weights[1:], strict=True):
        total += F.interpolate(F.conv2d(x, weight), size=total.shape[2:], mode="bilinear")
    return total


def roi_levels(rois: Tensor, levels: int) -> Tensor:
    """The pyramid level of each row, whose last four columns are a box."""
    side = ((rois[..., -2] - rois[..., -4]) * (rois[..., -1] - rois[..., -3])).sqrt()
    return (side / 56 + 1e-6).log2().floor().clamp(0, levels - 1).long()


def pyramid_roi_align(
    maps: Sequence[Tensor],
    rois: Tensor,
    strides: Sequence[int],
    sampling_ratio: int,
    roi_align: Any = torchvision.ops.roi_align,
) -> Tensor:
    """Aligned 7×7 RoIAlign, one level at a time. torchvision's own `MultiScaleRoIAlign` has no aligned mode."""
    if len(maps) == 1:
        return roi_align(maps[0], rois, 7, 1 / strides[0], sampling_ratio, aligned=True)
    levels = roi_levels(rois, len(maps))
    pooled = maps[0].new_empty(len(rois), maps[0].shape[1], 7, 7)
    for level, (features, stride) in enumerate(zip(maps, strides, strict=True)):
        rows = (levels == level).nonzero()[:, 0]
        pooled[rows] = roi_align(features, rois[rows], 7, 1 / stride, sampling_ratio, aligned=True)
    return pooled


def stack_levels(maps: Sequence[Tensor]) -> Tensor:
    """The maps one below another, in fp32 and NCHW. Each has a border that repeats its edge, as RoIAlign does."""
    batch, channels, _, width = maps[0].shape
    stacked = maps[0].new_zeros(batch, channels, sum(x.shape[2] + 2 for x in maps), width + 2, dtype=torch.float32)
    top = 0
    for x in maps:
        stacked[:, :, top : top + x.shape[2] + 2, : x.shape[3] + 2] = F.pad(x, (1, 1, 1, 1), "replicate")
        top += x.shape[2] + 2
    return stacked


def level_geometry(maps: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """For each level, its stride and then what moves a box to the level's place in `stack_levels`."""
    tops = itertools.accumulate((x.shape[2] + 2 for x in maps), initial=1)
    rows = [[stride, 1, top, 1, top] for stride, top in zip(strides, tops, strict=False)]
    return torch.tensor(rows, dtype=torch.float32, device=maps[0].device)


def stacked_roi_align(stacked: Tensor, geometry: Tensor, boxes: Tensor) -> Tensor:
    """`pyramid_roi_align` of boxes `[B, N, 4]` inside their images, in one call and with no wait."""
    own = geometry[roi_levels(boxes, len(geometry))]
    images = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand(-1, boxes.shape[1], 1)
    rois = torch.cat([images.float(), boxes / own[..., :1] + own[..., 1:]], dim=2).flatten(0, 1)
    return torch.ops.torchvision.roi_align(stacked, rois, 1.0, 7, 7, 0, True)
