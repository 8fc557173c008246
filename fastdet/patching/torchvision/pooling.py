"""torchvision's RoIAlign, on one feature map and on a pyramid."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import poolers

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    FULL,
    is_autocast,
    require,
    require_method,
    require_number,
    require_tensor,
)
from fastdet.patching.pooling import require_bins, require_maps
from fastdet.patching.routes import Route


def _require_boxes(maps: Any, boxes: Any) -> None:
    """Without autocast the original takes one dtype for both. In half precision it rounds each sample's position."""
    require_maps(maps, FLOATS)
    require(maps[0].dtype in FULL or is_autocast(maps[0]), "the feature maps are in half precision, without autocast")
    dtypes = [torch.float64 if maps[0].dtype == torch.float64 else torch.float32]
    if isinstance(boxes, list | tuple):
        require(1 <= len(boxes) <= maps[0].shape[0], "there are boxes for no image, or for too many")
        for own in boxes:
            require_tensor("boxes", own, (None, 4), dtypes)
    else:
        require_tensor("boxes", boxes, (None, 5), dtypes)


def _covers_roi_align(
    input: Any, boxes: Any, output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any
) -> None:
    _require_boxes([input], boxes)
    require_bins(output_size, [spatial_scale], sampling_ratio, aligned)


def _roi_align(**arguments: Any) -> Tensor:
    return ops.roi_align(**arguments).contiguous()


def _covers_pyramid(
    x_filtered: Any, boxes: Any, output_size: Any, sampling_ratio: Any, scales: Any, mapper: Any
) -> None:
    require(isinstance(boxes, list | tuple) and isinstance(output_size, tuple), "boxes or output_size has another type")
    _require_boxes(x_filtered, boxes)
    require(isinstance(scales, list | tuple) and len(scales) == len(x_filtered), "there is not a scale for each level")
    require_bins(output_size, scales, sampling_ratio, False)
    require(isinstance(mapper, poolers.LevelMapper), "mapper is not a LevelMapper")
    require_method(mapper, poolers.LevelMapper, "__call__")
    require_number("canonical_scale", mapper.s0, 1e-30)
    require(mapper.eps == 1e-6, "the mapper has another eps")
    require(len(x_filtered) == mapper.k_max - mapper.k_min + 1, "the levels' scales do not halve")


def _pool_pyramid(
    x_filtered: list[Tensor], boxes: list[Tensor], output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor:
    strides, finest = [1 / scale for scale in scales], mapper.s0 * 2.0 ** (mapper.k_min - mapper.lvl0)
    return ops.multiscale_roi_align(
        x_filtered, boxes, output_size, strides, sampling_ratio=sampling_ratio, aligned=False, finest_scale=finest
    ).contiguous()


_CHECK = "torchvision.ops.roi_align:check_roi_boxes_shape"
ROUTES = [
    Route(
        "torchvision.ops:roi_align",
        _covers_roi_align,
        _roi_align,
        [_CHECK, "torchvision.ops.roi_align:convert_boxes_to_roi_format", "torchvision.ops._utils:_cat"],
    ),
    Route(
        "torchvision.ops.poolers:_multiscale_roi_align",
        _covers_pyramid,
        _pool_pyramid,
        [
            ":_convert_to_roi_format",
            ":LevelMapper.__call__",
            ":box_area",
            ":roi_align",
            "torchvision.ops.boxes:_upcast",
            _CHECK,
        ],
    ),
]
