"""Multi-scale deformable attention in plain PyTorch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision


def level_sides(shapes: Sequence[Sequence[int]]) -> list[int]:
    """The first level's height and width, then the second's, and so on."""
    if isinstance(shapes, Tensor):
        raise TypeError("shapes must be a sequence of (height, width) pairs, got a tensor; pass shapes.tolist()")
    try:
        sides = [side for height, width in shapes for side in (height, width)]
    except (TypeError, ValueError):
        raise ValueError(f"shapes must be a sequence of (height, width) pairs, got {shapes}") from None
    if any(isinstance(side, float) or not hasattr(side, "__index__") for side in sides):
        raise ValueError(f"shapes must hold integers, got {shapes}")
    return sides


def deformable_attention(value: Tensor, shapes: Sequence[Sequence[int]], locations: Tensor, weights: Tensor) -> Tensor:
    """For each query and head, the weighted sum of bilinear samples from every level, with zeros outside."""
    sides, dtype = level_sides(shapes), box_precision(value)
    maps = value.to(dtype).split([height * width for height, width in zip(sides[::2], sides[1::2], strict=True)], 1)
    locations = locations.to(dtype).nan_to_num(-1).clamp(-1, 2)  # both ends are off any map
    total = locations.new_zeros(*weights.shape[:3], value.shape[3])
    for level, (pixels, points) in enumerate(zip(maps, locations.unbind(3), strict=True)):
        samples = _sample(pixels, sides[2 * level], sides[2 * level + 1], points)
        total = total + (samples * weights[:, :, :, level, :, None].to(dtype)).sum(3)
    return total.flatten(2).to(value.dtype)


def _sample(pixels: Tensor, height: int, width: int, points: Tensor) -> Tensor:
    """`[B, Q, H, P, D]` from `pixels[B, height * width, H, D]` at `points[B, Q, H, P, 2]`."""
    batch, _, heads, channels = pixels.shape
    padded = torch.cat([pixels, pixels.new_zeros(batch, 1, heads, channels)], 1)  # the last stands for all outside
    images = torch.arange(batch, device=pixels.device)[:, None, None, None]
    own_heads = torch.arange(heads, device=pixels.device)[:, None]
    x, y = points[..., 0] * width - 0.5, points[..., 1] * height - 0.5
    left, top = x.detach().floor(), y.detach().floor()
    corners = []
    for down, right in itertools.product((0, 1), repeat=2):
        column, row = left.long() + right, top.long() + down
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        share = (x - left if right else 1 - (x - left)) * (y - top if down else 1 - (y - top))
        corners.append(share[..., None] * padded[images, torch.where(inside, row * width + column, -1), own_heads])
    return corners[0] + corners[1] + corners[2] + corners[3]
