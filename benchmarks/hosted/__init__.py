"""What hosts.py times. Each host's module has `WORKS`, which maps a title to a function from `Setting` to `Work`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checks import Found, Tolerance, check_close, check_same_detections, full_precision

OBJECTS = 7  # in an image, as in COCO


@dataclass(frozen=True)
class Setting:
    device: torch.device
    ssd_outputs: Path | None

    @property
    def tolerance(self) -> float:
        return 1e-3 if full_precision(self.device, torch.float32) else 2e-2


@dataclass(frozen=True)
class Work:
    call: Callable[[], Any]
    check: Callable[[Any, Any], str]  # raises `Mismatch`, or describes the load
    target: float | None = None


def same_detections(ours: Sequence[Found], theirs: Sequence[Found]) -> str:
    check_same_detections(ours, theirs, Tolerance.of(ours[0]["scores"].device, torch.float32))
    return f"{sum(len(found['scores']) for found in ours) / len(ours):.0f} detections"


def training_step(model: nn.Module, loss: Callable[[], Tensor], setting: Setting) -> Work:
    def step() -> Tensor:
        torch.manual_seed(0)  # for the samplers
        model.zero_grad()
        total = loss()
        total.backward()
        return total.detach()

    def check(ours: Tensor, theirs: Tensor) -> str:
        check_close(ours, theirs, setting.tolerance)
        return f"{OBJECTS} objects"

    model.train()
    return Work(step, check)


def shift_to_pass(logits: Tensor, threshold: float, wanted: int) -> Tensor:
    """What to add to `logits` so that the sigmoid of `wanted` of them passes `threshold`."""
    return torch.tensor(threshold).logit() - logits.flatten().topk(wanted + 1).values[-1]
