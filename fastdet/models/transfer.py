"""Carries weights over to a model with other classes or options."""

from collections.abc import Sequence

import torch
from torch import nn

from fastdet.errors import FastdetError


@torch.no_grad()
def transfer_weights(
    source: nn.Module, target: nn.Module, old_names: Sequence[str], new_names: Sequence[str], keeps_classes: bool
) -> None:
    """Copies every weight, except the rows of a predictor whose meaning has changed."""
    old_rows, new_rows = _shared_rows(old_names, new_names if keeps_classes else [])
    old_weights, new_weights = source.state_dict(), target.state_dict()
    for key in sorted(old_weights.keys() | new_weights.keys()):
        old, new = old_weights.get(key), new_weights.get(key)
        fixed = slice(1 if ".predictor" in key else 0, None)
        if old is None or new is None or old.shape[fixed] != new.shape[fixed]:
            raise FastdetError(f"these options change the layers of {source.name}, so its weights do not fit: {key}")
        if key.startswith("head.") and ".predictor" in key:
            old = old.unflatten(0, (-1, 5 + len(old_names)))
            new = new.unflatten(0, (-1, 5 + len(new_names)))
            if len(old) == len(new):  # with other priors in a cell, the whole predictor starts afresh
                new[:, new_rows] = old[:, old_rows]
        elif old.shape == new.shape:  # as does a proposal network's, with other anchors
            new.copy_(old)


def _shared_rows(old_names: Sequence[str], new_names: Sequence[str]) -> tuple[list[int], list[int]]:
    """Where a prior's deltas and kept classes lie before and after. The background is kept if any class is."""
    if list(old_names) == list(new_names):  # by position, as a name may be repeated
        return list(range(5 + len(old_names))), list(range(5 + len(old_names)))
    labels = {name: label for label, name in enumerate(old_names)}
    kept = [(5 + labels[name], 5 + label) for label, name in enumerate(new_names) if name in labels]
    common = list(range(5 if kept else 4))
    return common + [old for old, _ in kept], common + [new for _, new in kept]
