"""Copies between the host and a GPU that go through pinned memory, so that the host does not wait for them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MAX_PINNED_BYTES = 256 << 20  # torch keeps pinned memory for reuse, so one huge image must not take any


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. The caller may overwrite it as soon as this returns."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.nbytes > _MAX_PINNED_BYTES:
        return tensor.to(device)
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


class Download:
    """Starts to copy the only tensor of `outputs` to the host."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        (tensor,) = outputs
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._finished = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> np.ndarray:
        if self._finished:
            self._finished.synchronize()
        return self._copy.numpy()
