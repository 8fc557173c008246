"""Carries weights over to a model with other options."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from fastdet.models.detector import Detector


@torch.no_grad()
def transfer_weights(source: Detector, target: Detector) -> None:
    """Copies every weight, except the rows of a predictor whose meaning has changed."""
    old_weights, new_weights = source.state_dict(), target.state_dict()
    for key in sorted(old_weights.keys() | new_weights.keys()):
        old, new = old_weights.get(key), new_weights.get(key)
        if old is None or new is None or old.shape[".predictor" in key :] != new.shape[".predictor" in key :]:
            raise FastdetError(f"these options change the layers of {source.name}, so its weights do not fit: {key}")
        if not key.startswith("head.") or ".predictor" not in key:
            if old.shape == new.shape:  # a proposal network with more anchors starts afresh
                new.copy_(old)
            continue
        old, new = (x.unflatten(0, (-1, 5 + model.config.num_classes)) for x, model in ((old, source), (new, target)))
        if len(old) == len(new):  # the same priors in a cell
            rows = slice(None if old.shape == new.shape else 4)
            new[:, rows] = old[:, rows]
