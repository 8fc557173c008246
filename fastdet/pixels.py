"""Scales deep pixels, meaning those of more than 8 bits, to the bytes that a detector sees.

A model's option `pixel_range` controls the scaling. An image that was read without one keeps its deep values beside
its bytes, so that the model which gets it can apply its own.
"""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

PixelRange = Literal["used", "full"] | tuple[float, float]

_OUTLIERS = 1e-4  # the share of values at each end that may be a sensor's dead or hot pixels
_DEEP_VALUES = "fastdet_deep_values"


def to_image(values: np.ndarray, pixel_range: PixelRange | None) -> Tensor:
    """uint8 `[3, H, W]`, with each pixel's colours side by side in memory, from `[H, W, 1]` or `[H, W, 3]`.

    NaN and masked values are no measurements, and become black.
    """
    is_deep = values.dtype != np.uint8
    levels = _to_bytes(values, pixel_range or "used") if is_deep else np.asarray(values)
    levels = levels.repeat(3, 2) if levels.shape[2] == 1 else np.require(levels, requirements=["C", "W"])
    image = torch.from_numpy(levels).permute(2, 0, 1)
    if is_deep and pixel_range is None:
        setattr(image, _DEEP_VALUES, values)
    return image


def contiguous(image: Tensor) -> Tensor:
    """As `Tensor.contiguous`, for an image that may hold deep values."""
    copy = image.contiguous()
    vars(copy).update(vars(image))
    return copy


def with_range(image: Tensor, pixel_range: PixelRange) -> Tensor:
    """The image by `pixel_range`, if it holds deep values and nobody has drawn on it since it was read."""
    values = getattr(image, _DEEP_VALUES, None)
    if values is None or pixel_range == "used" or not image.equal(to_image(values, "used")):
        return image
    return to_image(values, pixel_range)


def measurements(values: np.ndarray) -> np.ndarray:
    """The values that are finite and not masked, in one dimension."""
    return np.asarray(values)[_is_measured(values)]


def _is_measured(values: np.ndarray) -> np.ndarray:
    return np.isfinite(np.asarray(values)) & ~np.ma.getmask(values)


def _to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    if pixel_range == "full" and values.dtype == np.uint16 and values.shape[2] == 3:
        return (np.ma.filled(values, 0) >> 8).astype(np.uint8)  # the models with this rule learnt colour's high bytes
    low, high = _limits(measurements(values), pixel_range) if isinstance(pixel_range, str) else pixel_range
    levels = np.asarray(values).astype(np.result_type(values.dtype, np.float32))
    levels[np.isnan(levels) | np.ma.getmask(values)] = low
    return np.rint((levels.clip(low, high) - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)


def _limits(measured: np.ndarray, rule: str) -> tuple[float, float]:
    """The values that become 0 and 255. An image of one value keeps its brightness."""
    full = 0, 1 if measured.dtype.kind == "f" else 65535
    if not measured.size:
        return full
    least, most = float(measured.min()), float(measured.max())
    if rule == "full" and not full[0] <= least <= most <= full[1]:
        raise ValueError(f"its values run from {least:g} to {most:g}, outside 0 to {full[1]}")
    if rule == "full" or least == most:
        return full
    skipped = min(int(measured.size * _OUTLIERS) + 1, measured.size // 100)
    ranks = [skipped, measured.size - 1 - skipped]
    low, high = map(float, np.partition(measured, ranks)[ranks])
    return (low, high) if low < high else (least, most)
