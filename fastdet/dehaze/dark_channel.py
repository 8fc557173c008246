"""The dark channel prior (He, Sun and Tang, 2009), refined by a guided filter.

Almost every patch of a clear outdoor image has a pixel that is nearly black in some channel. Whatever brightness
remains in a patch's darkest value is therefore airlight, and tells how much of the scene's light got through.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PATCH = 15
_FILTER_SIDE = 120  # the guided filter's coefficients are smooth, so they are fitted on a copy this small
_FILTER_RADIUS = 10
_FILTER_EPS = 1e-3
_BRIGHTEST = 0.001  # the share of the dark channel from which the airlight is read


class DarkChannelPrior(nn.Module):
    """Dehazes `[B, 3, H, W]` RGB in 0 to 1. It has no weights.

    Args:
        patch: The side of the dark channel's window, which must be odd.
        strength: The fraction of the haze to remove. Leaving a little keeps a sense of depth.
        min_transmission: Limits how far noise in the thickest fog is amplified.
    """

    def __init__(self, patch: int = _PATCH, strength: float = 0.95, min_transmission: float = 0.1) -> None:
        super().__init__()
        self.patch, self.strength, self.min_transmission = patch, strength, min_transmission

    def forward(self, images: Tensor) -> Tensor:
        """Dehazes `images`, float `[B, 3, H, W]` RGB in 0 to 1, to the same shape, dtype and range."""
        airlight = estimate_airlight(images, self.patch)
        coarse = 1 - self.strength * dark_channel(images / airlight, self.patch)
        transmission = guided_filter(images.mean(1, keepdim=True), coarse).clamp(self.min_transmission, 1)
        return ((images - airlight) / transmission + airlight).clamp(0, 1)


def dark_channel(images: Tensor, patch: int) -> Tensor:
    """The minimum over channels and over a square window, `[B, 1, H, W]`."""
    darkest = F.pad(images.amin(1, keepdim=True), [patch // 2] * 4, mode="replicate")
    return darkest.unfold(2, patch, 1).amin(-1).unfold(3, patch, 1).amin(-1)


def guided_filter(guide: Tensor, source: Tensor) -> Tensor:
    """Smooths `source` while keeping the edges of `guide`, by fitting it locally as `slope · guide + offset`."""
    size = guide.shape[-2:]
    step = max(1, round(min(size) / _FILTER_SIDE))
    moments = torch.cat([guide, source, guide * guide, guide * source], 1)
    guide_mean, source_mean, square, product = _box_mean(F.avg_pool2d(moments, step, ceil_mode=True)).split(1, 1)
    slope = (product - guide_mean * source_mean) / (square - guide_mean**2 + _FILTER_EPS)
    coefficients = _box_mean(torch.cat([slope, source_mean - slope * guide_mean], 1))
    slope, offset = F.interpolate(coefficients, size, mode="bilinear").split(1, 1)
    return slope * guide + offset


def _box_mean(maps: Tensor) -> Tensor:
    side, radius = 2 * _FILTER_RADIUS + 1, _FILTER_RADIUS
    maps = F.avg_pool2d(maps, (side, 1), 1, (radius, 0), count_include_pad=False)
    return F.avg_pool2d(maps, (1, side), 1, (0, radius), count_include_pad=False)


def estimate_airlight(images: Tensor, patch: int = _PATCH) -> Tensor:
    """The mean colour `[B, 3, 1, 1]` of the haziest pixels, ties included so that every device picks the same."""
    dark = dark_channel(images, patch)
    values = dark.flatten(1)
    floor = values.topk(max(1, int(values.shape[1] * _BRIGHTEST))).values[:, -1]
    haziest = dark >= floor[:, None, None, None]
    return ((images * haziest).sum((2, 3), keepdim=True) / haziest.sum((2, 3), keepdim=True)).clamp(min=1 / 255)
