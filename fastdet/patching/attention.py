"""Deformable attention under the parameters' names that mmcv, Ultralytics and transformers all use."""

from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    Uncovered,
    is_autocast,
    require,
    require_integer,
    require_tensor,
    same_under_autocast,
)

MAX_LEVELS, MAX_SIDE, MAX_ELEMENTS = 16, 2**22, 2**30  # the limits of `ops.deformable_attention`


def covers_attention(value: Any, value_spatial_shapes: Any, sampling_locations: Any, attention_weights: Any) -> None:
    levels = require_levels(value_spatial_shapes)
    require_samples(value, sampling_locations, attention_weights, (levels, None))


def require_levels(shapes: Any) -> int:
    """Returns the number of levels."""
    if isinstance(shapes, Tensor):
        require_tensor("the list of shapes", shapes, (None, 2), (torch.int32, torch.int64))
    else:
        require(isinstance(shapes, list | tuple), "the shapes are not a list")
        for pair in shapes:
            require(isinstance(pair, list | tuple) and len(pair) == 2, "the shapes are not pairs")
            for side in pair:
                require_integer("a level's side", side, 1, MAX_SIDE)
    require(1 <= len(shapes) <= MAX_LEVELS, "there are no levels, or too many")
    return len(shapes)


def require_samples(
    value: Any, locations: Any, weights: Any, points: tuple[int | None, ...], dtypes: tuple[torch.dtype, ...] = ()
) -> None:
    """`points` are the sizes of the axes that hold one head's points. By default the dtypes are `grid_sample`'s."""
    require_tensor("value", value, (None,) * 4, FLOATS)
    dtypes = dtypes or same_under_autocast(value)
    require_tensor("sampling_locations", locations, (value.shape[0], None, value.shape[2], *points, 2), dtypes)
    require_tensor("attention_weights", weights, locations.shape[:-1], dtypes)
    for tensor in (value, locations):
        require(tensor.numel() > 0, "an argument is empty")
        require(tensor.numel() <= MAX_ELEMENTS * value.shape[0], "an argument is too large")


def attend(value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor) -> Any:
    """The originals are written with `grid_sample`, whose result under autocast is fp32."""
    shapes = value_spatial_shapes.tolist() if isinstance(value_spatial_shapes, Tensor) else value_spatial_shapes
    if not fills(shapes, value):
        return Uncovered("the levels do not have as many pixels as value")
    if is_autocast(value) and value.dtype != torch.float64:
        value = value.float()
    return ops.deformable_attention(value, shapes, sampling_locations, attention_weights)


def fills(shapes: Any, value: Tensor) -> bool:
    sides_fit = all(0 < side <= MAX_SIDE for pair in shapes for side in pair)
    return sides_fit and sum(height * width for height, width in shapes) == value.shape[1]
