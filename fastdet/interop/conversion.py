"""Moves a foreign checkpoint's tensors into a model, and insists that every one of them finds its place."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastdet.errors import FastdetError


class Source:
    """Hands out tensors by name and remembers which are left."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.left = {key: value for key, value in weights.items() if not key.endswith(".num_batches_tracked")}

    def shape(self, key: str, dims: int) -> torch.Size:
        if key not in self.left:
            raise FastdetError(f"it has no {key}")
        if self.left[key].dim() != dims:
            raise FastdetError(f"its {key} has shape {list(self.left[key].shape)}")
        return self.left[key].shape

    def take(self, key: str, *shape: int) -> Tensor:
        if self.shape(key, len(shape)) != shape:
            raise FastdetError(f"its {key} has shape {list(self.left[key].shape)}, where {list(shape)} is expected")
        return self.left.pop(key)

    def copy_layer(self, name: str, layer: torch.nn.Module) -> None:
        """Fills `layer` from the tensors under `name`, which have the same names and shapes as its own."""
        for key, tensor in layer.state_dict().items():
            if not key.endswith("num_batches_tracked"):
                tensor.copy_(self.take(f"{name}.{key}", *tensor.shape))

    def merge_predictor(
        self, boxes: str, classes: str, predictor: torch.nn.Module, columns: int, roll: int = 0
    ) -> None:
        """Fills a layer that predicts four deltas and then the logits from a layer for each.

        `columns` is the number of both for one prior. `roll=1` moves a background from last place to first.
        """
        for key, tensor in predictor.state_dict().items():
            rows = tensor.unflatten(0, (-1, columns))
            for name, part, shift in ((boxes, rows[:, :4], 0), (classes, rows[:, 4:], roll)):
                taken = self.take(f"{name}.{key}", len(part) * part.shape[1], *tensor.shape[1:])
                part.copy_(taken.reshape(part.shape).roll(shift, 1))

    def require_used(self) -> None:
        if self.left:
            raise FastdetError(f"{len(self.left)} of its tensors have no place, such as {next(iter(self.left))}")
