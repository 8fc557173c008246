"""Turns what a user typed into a device that exists."""

import torch

from fastdet.errors import FastdetError
from fastdet.ops.gpu_support import gpu_problem


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default the GPU if there is one and the CPU otherwise."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise FastdetError(f"{name!r} is not a device; use cpu, cuda or cuda:N") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= present:
        raise FastdetError(f"there is no device {device}: torch finds {present} {device.type} devices here")
    if device.type == "cuda" and (problem := gpu_problem(device)):
        raise FastdetError(f"{problem} Until then, --device cpu works.")
    return device
