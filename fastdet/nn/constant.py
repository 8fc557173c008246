"""A tensor that follows a model's device but not its dtype."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    """Holds fp32 values that `model.half()` must not round, such as priors. They are not saved in checkpoints.

    It keeps them as given, so that values from the host also outlast the meta device and `to_empty`.

    Args:
        value: A tensor or nested lists of numbers. The attribute of this name has them, on the module's device.
    """

    value: Tensor

    def __init__(self, value: object) -> None:
        super().__init__()
        self._original = value.float() if isinstance(value, Tensor) else torch.tensor(value, device="cpu").float()
        self.register_buffer("value", self._original.to(torch.get_default_device(), copy=True), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Constant":
        self.place(fn(self.value).device)
        return self

    def place(self, device: torch.device) -> None:
        """Copies the values as they were given to `device`."""
        self.value = self._original.to(device, copy=True)
