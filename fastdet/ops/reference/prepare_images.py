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
    color_steps: Tensor | None = None,
    color_regions: Tensor | None = None,
) -> Tensor:
    height, width = padded_size or largest(sizes)
    slots = []
    for index, (image, size) in enumerate(zip(images, sizes, strict=True)):
        pixels = image[None].to(torch.promote_types(dtype, torch.float32)) / 255
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)[0]
        if color_steps is not None:
            changed = _recoloured(pixels, color_steps[index].float().to(pixels.dtype))
            pixels = changed if color_regions is None else changed.where(_mask(color_regions[index], size), pixels)
        pixels = (pixels - pixels.new_tensor(mean)[:, None, None]) / pixels.new_tensor(std)[:, None, None]
        slots.append(F.pad(pixels, (0, width - size[1], 0, height - size[0], 0, channels - 3)))
    return torch.stack(slots).to(dtype).contiguous(memory_format=memory_format)


def _recoloured(pixels: Tensor, steps: Tensor) -> Tensor:
    for step in steps:
        matrix = step[:12].view(3, 4)
        pixels = (torch.einsum("oi,iyx->oyx", matrix[:, :3], pixels) + matrix[:, 3, None, None]).clamp(0, 1)
        (r, g, b), most, spread = pixels, pixels.amax(0), pixels.amax(0) - pixels.amin(0)
        rise = torch.where(most == r, g - b, torch.where(most == g, b - r + 2 * spread, r - g + 4 * spread))
        places = (rise / spread.where(spread > 0, 1) + 6 * step[12] + step.new_tensor([5, 3, 1])[:, None, None]) % 6
        pixels = most - spread * torch.minimum(places, 4 - places).clamp(0, 1)
    return pixels


def _mask(region: Tensor, size: Size) -> Tensor:
    y, x = (torch.arange(side, device=region.device) for side in size)
    return ((region[1] <= y) & (y < region[3]))[:, None] & (region[0] <= x) & (x < region[2])
