"""Turns a library's lists of each image's objects into fastdet's padded batches, without waiting for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """`torch.tensor(..., device=...)` would wait for the work that is queued."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Padding:
    """For images with `sizes` rows. The padding repeats the batch's first row, so it is as valid as the rest."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes = list(sizes)
        counts, places = np.array(sizes, dtype=np.int64), np.arange(max(sizes))
        is_real = places < counts[:, None]
        self.counts, self.is_real = upload(counts, device), upload(is_real, device)
        self._rows = upload((places + (counts.cumsum() - counts)[:, None]) * is_real, device)

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """`[B, most rows, ...]`, from a tensor for each image."""
        return torch.cat(list(tensors))[self._rows]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """The `rows [..., M]` of `values [..., N]` or `[..., N, D]`. The rows must not be negative."""
    if values.dim() == rows.dim():
        return values.gather(-1, rows)
    return values.gather(-2, rows[..., None].expand(*rows.shape, values.shape[-1]))
