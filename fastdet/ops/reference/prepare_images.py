"""Resizing, normalising and padding, one image and one torch op at a time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]


def largest(sizes: Sequence[Size]) -> Size:
    return max(height for height, _ in sizes), max(width for _, width in sizes)


def prepare_images(
    images: Sequence[Tensor],
    sizes: Sequence[Size],
    padded_size: Size | None = None,
    *,
    mean: Sequence[float] = (0.0, 0.0, 0.0),
    std: Sequence[float] = (1.0, 1.0, 1.0),
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    channels: int = 3,
) -> Tensor:
    height, width = padded_size or largest(sizes)
    slots = []
    for image, size in zip(images, sizes, strict=True):
        pixels = image[None].to(torch.promote_types(dtype, torch.float32)) / 255
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)[0]
        pixels = (pixels - pixels.new_tensor(mean)[:, None, None]) / pixels.new_tensor(std)[:, None, None]
        slots.append(F.pad(pixels, (0, width - size[1], 0, height - size[0], 0, channels - 3)))
    return torch.stack(slots).to(dtype).contiguous(memory_format=memory_format)
