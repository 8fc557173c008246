"""Bilinear resizing and concatenation in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops._feature_maps import as_pair, promoted


def upsample_concat(
    tensors: Sequence[Tensor], size: int | Sequence[int] | None = None, align_corners: bool = False
) -> Tensor:
    """Resizes each `[N, C_i, H_i, W_i]` tensor to `size`, by default the first's, and joins them along channels."""
    tensors = promoted(tensors, "tensors")
    size = as_pair(tensors[0].shape[2:] if size is None else size, "size")
    return torch.cat([_resize(x, size, align_corners) for x in tensors], dim=1)


def _resize(x: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    if x.shape[2:] == size:
        return x
    if 0 in (*x.shape[:2], *size):  # F.interpolate refuses most empty results
        return x.flatten()[:0].reshape(*x.shape[:2], *size)
    return F.interpolate(x, size=size, mode="bilinear", align_corners=align_corners)
