"""What `ops.roi_align` and `ops.multiscale_roi_align` cover, for torchvision's and mmcv's routes alike."""

from collections.abc import Sequence
from typing import Any

import torch

from fastdet.patching.coverage import require, require_integer, require_number, require_tensor

MAX_LEVELS, MAX_SAMPLING_RATIO = 8, 1024


def require_maps(maps: Any, dtypes: Sequence[torch.dtype]) -> None:
    require(isinstance(maps, list | tuple) and 1 <= len(maps) <= MAX_LEVELS, "there are no levels, or too many")
    require_tensor("a feature map", maps[0], (None,) * 4, dtypes)
    for level in maps:
        require_tensor("a feature map", level, (*maps[0].shape[:2], None, None), (maps[0].dtype,))
        require(level.numel() > 0, "a feature map is empty")


def require_bins(output_size: Any, scales: Sequence[Any], sampling_ratio: Any, aligned: Any) -> None:
    sides = output_size if isinstance(output_size, list | tuple) else [output_size] * 2
    require(len(sides) == 2, "output_size is not a pair")
    for side in sides:
        require_integer("output_size", side, 1)
    for scale in scales:
        require_number("spatial_scale", scale, 1e-30)
    require_integer("sampling_ratio", sampling_ratio, -(2**31), MAX_SAMPLING_RATIO)
    require(isinstance(aligned, bool), "aligned is not a bool")
