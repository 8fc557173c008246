"""Runs fastdet's commands in this process, with or without their network."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fastdet import models
from fastdet.cli.main import app
from harness.checks import Found

SMALL: dict[str, Any] = {"short_side": 64, "long_side": 64, "neck_channels": 8, "head_channels": 8}


def run_command(*arguments: object) -> str:
    """What the command printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


def save_small_model(folder: Path, classes: int) -> Path:
    """One that loads at once, gets through a long video, and whose own memory hides nothing."""
    torch.manual_seed(0)
    model = models.create("cascade-rcnn-r50", classes, backbone="resnet10t", test_proposals=20, **SMALL)
    models.save_model(model, folder / "small.safetensors")
    return folder / "small.safetensors"


@contextlib.contextmanager
def replaying(found: Sequence[Found]) -> Iterator[list[int]]:
    """An optimised model's `predict` answers at once, with each of `found` in turn. Yields the sizes of its batches."""
    batches: list[int] = []

    def predict(_: object, images: Any, batch_size: int | None = None) -> list[Found]:
        first = sum(batches)
        results = [dict(found[index % len(found)]) for index, _ in enumerate(images, first)]
        batches.append(len(results))
        return results

    with mock.patch.object(models.OptimizedDetector, "predict", predict):
        yield batches
