"""RoIAlign on one map and on a pyramid."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from baselines.blocks import pyramid_roi_align, roi_levels
from fastdet import ops
from harness.case import COMPILED, LAYOUTS, Backward, Case, Setting, Work, compiled, size_in_bytes
from harness.checks import check_close
from harness.inputs import clustered_boxes
from harness.results import OURS
from harness.targets import Target

HEIGHT, WIDTH, CHANNELS, BINS, RATIO = 800, 1344, 256, 7, 2


def ours(maps: Sequence[Tensor], rois: Tensor, strides: Sequence[int]) -> Tensor:
    if len(maps) == 1:
        return ops.roi_align(maps[0], rois, BINS, 1 / strides[0], RATIO, aligned=True)
    return ops.multiscale_roi_align(maps, rois, BINS, strides, sampling_ratio=RATIO)


def torchvision_align(maps: Sequence[Tensor], rois: Tensor, strides: Sequence[int]) -> Tensor:
    with torch.autocast(rois.device.type, maps[0].dtype, enabled=maps[0].dtype != torch.float32):
        return pyramid_roi_align(maps, rois, strides, RATIO)  # autocast is how it keeps the RoIs in fp32


def mmcv_align(maps: Sequence[Tensor], rois: Tensor, strides: Sequence[int]) -> Tensor:
    def roi_align(features: Tensor, rois: Tensor, size: int, scale: float, ratio: int, aligned: bool) -> Tensor:
        return import_module("mmcv.ops").roi_align(features, rois, size, scale, ratio, "avg", aligned)

    return pyramid_roi_align(maps, rois, strides, RATIO, roi_align)


def bag_of_pixels(maps: Sequence[Tensor], rois: Tensor, geometry: Tensor) -> Tensor:
    """RoIAlign with no sync, for RoIs inside one image: each bin is a weighted bag of 16 rows of a table of pixels.

    `geometry` holds each level's stride and first row.
    """
    pixels = [features.permute(0, 2, 3, 1).flatten(0, 2) for features in maps]
    stride, first_row = geometry[roi_levels(rois, len(maps))].unbind(1)
    ys, y_weights = _taps(rois[:, 2], rois[:, 4], stride, HEIGHT)
    xs, x_weights = _taps(rois[:, 1], rois[:, 3], stride, WIDTH)
    starts = first_row[:, None, None] + ys * (WIDTH // stride)[:, None, None]
    rows = (starts[:, :, None, :, None] + xs[:, None, :, None, :]).flatten(3).flatten(0, 2)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).reshape(rows.shape)
    table = torch.cat(pixels) if len(pixels) > 1 else pixels[0]
    bins = F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights.to(table.dtype))
    return bins.view(len(rois), BINS, BINS, -1).permute(0, 3, 1, 2)


def _taps(start: Tensor, end: Tensor, stride: Tensor, extent: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels `[K, BINS, 2 * RATIO]` that each bin reads, and their weights."""
    fractions = (torch.arange(BINS * RATIO, device=start.device) + 0.5) / (BINS * RATIO)
    last = (extent // stride - 1)[:, None]
    points = ((start[:, None] + (end - start)[:, None] * fractions) / stride[:, None] - 0.5).clamp(min=0).minimum(last)
    low = points.long()
    taps = torch.stack([low, (low + 1).minimum(last)], dim=2)
    weights = torch.stack([1 - (points - low), points - low], dim=2) / RATIO
    return taps.view(len(start), BINS, -1), weights.view(len(start), BINS, -1)


def roi_align(setting: Setting, strides: Sequence[int], backward: bool) -> Work:
    boxes, _ = clustered_boxes(setting.scaled(1000), HEIGHT, WIDTH)
    rois = F.pad(boxes, (1, 0)).to(setting.device)
    maps = [setting.features(1, CHANNELS, HEIGHT // stride, WIDTH // stride) for stride in strides]
    grad = setting.features(len(rois), CHANNELS, BINS, BINS)
    pixels = torch.tensor([0] + [features[0, 0].numel() for features in maps[:-1]])
    geometry = torch.stack([torch.tensor(strides), pixels.cumsum(0)], dim=1).to(setting.device)

    shape = "×".join(map(str, maps[0].shape[1:]))
    size = f"{len(rois):,} RoIs, {shape}{' and 3 coarser maps' if len(maps) > 1 else ''}, 7×7, ratio {RATIO}"
    work = Work(setting, size, partial(check_close, tolerance=setting.tolerance), size_in_bytes(*maps, grad))

    def add(library: str, layout: str, function: Callable[..., Tensor], levels: object) -> None:
        inputs = [x.detach().to(memory_format=LAYOUTS[layout]).requires_grad_(backward) for x in maps]
        forward = partial(function, inputs, rois, levels)
        work.add(library, Backward(forward, inputs, grad) if backward else forward, layout)

    for layout in LAYOUTS:
        add(OURS, layout, ours, strides)
    # These two kernels know only NCHW, and the formula only channels_last. Any other layout would cost them a copy.
    add("torchvision", "NCHW", torchvision_align, strides)
    add("mmcv", "NCHW", mmcv_align, strides)
    add("eager", "channels_last", bag_of_pixels, geometry)
    add(COMPILED, "channels_last", compiled(bag_of_pixels), geometry)
    return work


CPU = [Target("torchvision", 15, "channels_last"), Target("torchvision", 8, "NCHW")]
GPU = [Target("torchvision", 4)]
one_map = partial(roi_align, strides=(8,))
pyramid = partial(roi_align, strides=(4, 8, 16, 32))

CASES = [
    Case("roi_align", "RoIAlign forward", partial(one_map, backward=False), CPU, GPU),
    Case("roi_align_backward", "RoIAlign backward", partial(one_map, backward=True), CPU, GPU),
    Case("multiscale_roi_align", "Pyramid RoIAlign forward", partial(pyramid, backward=False), gpu=GPU),
    Case("multiscale_roi_align_backward", "Pyramid RoIAlign backward", partial(pyramid, backward=True), gpu=GPU),
]
