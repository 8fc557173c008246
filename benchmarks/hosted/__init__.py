"""What the suite `hosts` times. Each library's module has `LOADS`, which maps a title to a function that builds one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.case import Setting
from harness.checks import Found, Tolerance, check_close, check_same_detections

OBJECTS = 7  # in an image, as in COCO


@dataclass(frozen=True)
class Load:
    call: Callable[[], Any]
    check: Callable[[Any, Any], str]  # raises `Mismatch`, or describes the load
    batch: int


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
