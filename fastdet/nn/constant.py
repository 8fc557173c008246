"""A tensor that follows a model's device but not its dtype."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    """Holds fp32 values that `model.half()` must not round, such as priors. They are not saved in checkpoints."""

    value: Tensor

    def __init__(self, value: object) -> None:
        super().__init__()
        self.register_buffer("value", torch.as_tensor(value, dtype=torch.float32), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Constant":
        moved = fn(self.value)
        self.value = moved if moved.dtype == torch.float32 else self.value.to(moved.device)
        return self
