"""The two formats in which regions of interest are given."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops._script import script_form


def as_rois(boxes: Tensor | Sequence[Tensor], features: Tensor, name: str, columns: int = 4) -> Tensor:
    """Rows of a batch index and a box of `columns` values, from such rows or from one tensor of boxes per image.

    They are fp64 beside fp64 features and otherwise fp32: half precision holds neither coordinates nor indices.
    """
    return _scriptable_rois(boxes if isinstance(boxes, Tensor) else list(boxes), features, name, columns)


@script_form(as_rois)
def _scriptable_rois(boxes: Tensor | list[Tensor], features: Tensor, name: str, columns: int = 4) -> Tensor:
    dtype = torch.float64 if features.dtype == torch.float64 else torch.float32
    if isinstance(boxes, Tensor):
        _check(boxes, 1 + columns, name)
        return boxes.to(dtype)
    else:
        for image_boxes in boxes:
            _check(image_boxes, columns, f"each tensor in {name}")
        rows = [F.pad(image_boxes.to(dtype), (1, 0), value=float(index)) for index, image_boxes in enumerate(boxes)]
        return torch.cat(rows) if rows else features.new_empty((0, 1 + columns), dtype=dtype)


def _check(boxes: Tensor, columns: int, name: str) -> None:
    if not isinstance(boxes, Tensor):
        raise TypeError(f"{name} must be a floating-point tensor, got {type(boxes).__name__}")
    if not boxes.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {boxes.dtype}")
    if boxes.dim() != 2 or boxes.shape[1] != columns:
        raise ValueError(f"{name} must have shape [K, {columns}], got {list(boxes.shape)}")
