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
    "float[] std, ScalarType dtype, bool channels_last) -> Tensor"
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
) -> Tensor:
    """Resizes images by antialiased bilinear interpolation, normalises them, and pads them into one batch.

    Args:
        images: One or more uint8 tensors `[3, Hᵢ, Wᵢ]` on one device, with any strides.
        sizes: The `(height, width)` that each is resized to.
        padded_size: The batch's `(height, width)`. By default the smallest that holds every image.
        mean: Subtracted from each colour, after scaling it to 0 to 1.
        std: Divides each colour afterwards.
        dtype: The batch's, float.
        memory_format: The batch's: `torch.contiguous_format` or `torch.channels_last`.
        channels: The batch's. Those past the third are zero. Tensor cores want a multiple of 8.

    Returns:
        `[len(images), channels, height, width]`. Each image is at the top left, and the rest is zero.
    """
    if len(images) == 0 or len(images) != len(sizes):
        raise ValueError(f"images and sizes must have the same length, at least 1, got {len(images)} and {len(sizes)}")
    if memory_format not in (torch.contiguous_format, torch.channels_last):
        raise ValueError(f"memory_format must be torch.contiguous_format or torch.channels_last, got {memory_format}")
    if not has_kernels(images[0]) or torch.onnx.is_in_onnx_export():
        form: dict[str, Any] = {"dtype": dtype, "memory_format": memory_format, "channels": channels}
        return reference.prepare_images(images, sizes, padded_size, mean=mean, std=std, **form)
    height, width = padded_size or largest(sizes)
    sides = [side for size in sizes for side in size]
    channels_last = memory_format == torch.channels_last
    return _prepare(list(images), sides, height, width, channels, list(mean), list(std), dtype, channels_last)


@torch.library.register_fake("fastdet::prepare_images")
def _fake(images: list[Tensor], sizes: list[int], height: int, width: int, channels: int, *rest: Any) -> Tensor:
    *_, dtype, channels_last = rest
    require_one_device(**{f"images[{index}]": image for index, image in enumerate(images)})
    shape, layout = (len(images), channels, height, width), _feature_maps.memory_format(channels_last)
    return torch.empty(shape, dtype=dtype, device=images[0].device, memory_format=layout)
