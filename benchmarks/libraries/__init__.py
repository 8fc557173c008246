"""What the suite `hosts` times and the suite `losses` counts.

A library's module has `LOADS` for the first and `FORWARDS` for the second. Both map titles to builders.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from harness import options
from harness.case import Setting
from harness.checks import Found, Tolerance, check_close, check_same_detections

OBJECTS = 7  # in an image, as in COCO
COUNTED_IMAGES = 8


@dataclass(frozen=True)
class Load:
    call: Callable[[], Any]
    check: Callable[[Any, Any], str]  # raises `Mismatch`, or describes the load
    batch: int
    checked: Callable[[], Any] | None = None  # gives the output that is compared, if `call` draws at random


@dataclass(frozen=True)
class Forward:
    call: Callable[[], Any]  # up to the losses
    network: Sequence[nn.Module]  # whose work is not counted


def installed_libraries(names: Iterable[str]) -> Iterator[tuple[str, ModuleType]]:
    os.environ["YOLO_OFFLINE"] = "1"
    sys.modules["kernels"] = None  # type: ignore[assignment]  # transformers would take kernels.py for its own
    for name in names:
        try:
            yield name, importlib.import_module(f"libraries.{name}")
        except ImportError as error:
            options.note(f"Leaving out {name}: {error}")


@contextmanager
def first_draws() -> Iterator[None]:
    """Makes torchvision's sampler and fastdet's take the first priors of each kind, so that they can be compared."""

    def equal_keys(matches: Tensor) -> Tensor:
        return torch.zeros_like(matches, dtype=torch.float32)

    with mock.patch("torch.randperm", torch.arange), mock.patch("fastdet.ops.matching.random_keys", equal_keys):
        yield


def batch_size(setting: Setting, usual: int) -> int:
    """On a GPU, the images that the library's own recipe gives each GPU."""
    return usual if setting.device.type == "cuda" else 1


def same_detections(setting: Setting, ours: Sequence[Found], theirs: Sequence[Found]) -> str:
    check_same_detections(ours, theirs, Tolerance.of(setting.device, setting.dtype))
    return f"{sum(len(found['scores']) for found in ours) / len(ours):.0f} detections"


def inference(setting: Setting, call: Callable[[], Any]) -> Callable[[], Any]:
    return torch.inference_mode()(setting.autocast()(call))


def training_step(model: nn.Module, loss: Callable[[], Tensor], setting: Setting, batch: int) -> Load:
    def step() -> Tensor:
        torch.manual_seed(0)  # for the samplers
        model.zero_grad()
        with setting.autocast():
            total = loss()
        total.backward()
        return total.detach()

    def check(ours: Tensor, theirs: Tensor) -> str:
        check_close(ours, theirs, setting.tolerance)
        return f"{OBJECTS} objects"

    model.train()
    return Load(step, check, batch)


def shift_to_pass(logits: Tensor, threshold: float, wanted: int) -> Tensor:
    """What to add to `logits` so that the sigmoid of `wanted` of them passes `threshold`."""
    return torch.tensor(threshold).logit() - logits.flatten().topk(wanted + 1).values[-1]
