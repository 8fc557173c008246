"""From uint8 images of different sizes to a network's input, as one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.ops import _feature_maps, reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._library import define, has_kernels
from fastdet.ops.reference.prepare_images import largest

_prepare = define(
    "prepare_images(Tensor[] images, SymInt[] sizes, SymInt height, SymInt width, int channels, float[] mean, "
    "float[] std, ScalarType dtype, bool channels_last, Tensor? color_steps, Tensor? color_regions) -> Tensor"
)


def prepare_images(
    images: Sequence[Tensor],
    sizes: Sequence[tuple[int, int]],
    padded_size: tuple[int, int] | None = None,
    *,
    mean: Sequence[float] = (0.0, 0.0, 0.0),
    std: Sequence[float] = (1.0, 1.0, 1.0),
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    channels: int = 3,
    color_steps: Tensor | None = None,
    color_regions: Tensor | None = None,
) -> Tensor:
    """Resizes images by antialiased bilinear interpolation, normalises them, and pads them into one batch.

    Args:
        images: One or more uint8 tensors `[3, Hᵢ, Wᵢ]` on one device, with any strides.
        sizes: The `(height, width)` that each is resized to.
        padded_size: The batch's `(height, width)`. By default the smallest that holds every image.
        mean: Subtracted from each colour, after scaling it to 0 to 1.
        std: Divides each colour afterwards.
        dtype: The batch's floating-point dtype.
        memory_format: The batch's layout: `torch.contiguous_format` or `torch.channels_last`.
        channels: The number of channels in the batch. Those past the third are zero. Tensor cores want a multiple of 8.
        color_steps: `[len(images), S, 13]`, float: colour augmentation between the resizing and the normalising. Each
            step is a 3×4 affine map of RGB in 0 to 1, row by row, whose result is clamped to that range, and then a hue
            shift from -0.5 to 0.5.
        color_regions: `[len(images), 4]` integers: the `(x1, y1, x2, y2)` in the batch's pixels within which the steps
            apply. By default everywhere.

    Returns:
        `[len(images), channels, height, width]`. Each image is at the top left, and the rest is zero.
    """
    if len(images) == 0 or len(images) != len(sizes):
        raise ValueError(f"images and sizes must have the same length, at least 1, got {len(images)} and {len(sizes)}")
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise ValueError(f"memory_format must be torch.contiguous_format or torch.channels_last, got {memory_format}")
    if not has_kernels(images[0]) or torch.onnx.is_in_onnx_export():
        options: dict[str, Any] = {"dtype": dtype, "memory_format": memory_format, "channels": channels}
        options |= {"color_steps": color_steps, "color_regions": color_regions}
        return reference.prepare_images(images, sizes, padded_size, mean=mean, std=std, **options)
    height, width = padded_size or largest(sizes)
    sides = [side for size in sizes for side in size]
    channels_last = memory_format == torch.channels_last
    colours = color_steps if color_steps is None else color_steps.detach(), color_regions
    return _prepare(list(images), sides, height, width, channels, list(mean), list(std), dtype, channels_last, *colours)


@torch.library.register_fake("fastdet::prepare_images")
def _fake(images: list[Tensor], sizes: list[int], height: int, width: int, channels: int, *rest: Any) -> Tensor:
    *_, dtype, channels_last, color_steps, color_regions = rest
    named = {f"images[{index}]": image for index, image in enumerate(images)}
    require_one_device(**named, color_steps=color_steps, color_regions=color_regions)
    shape, layout = (len(images), channels, height, width), _feature_maps.memory_format(channels_last)
    return torch.empty(shape, dtype=dtype, device=images[0].device, memory_format=layout)
