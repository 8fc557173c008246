"""Finds the device that a user means, and what suits it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastdet.errors import FastdetError
from fastdet.ops.gpu_support import gpu_problem
from fastdet.ops.triton import allows_tf32

# Parts of the names of the sm_75 GPUs whose chips, TU116 and TU117, have no tensor cores.
_NO_TENSOR_CORES = ("GTX 16", "MX450", "MX550", "30HX", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000")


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


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def uses_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether convolutions in `dtype` run on tensor cores, with torch's settings as they are."""
    if device.type != "cuda":
        return False
    major = torch.cuda.get_device_capability(device)[0]
    if major >= 8:
        return allows_tf32() if dtype == torch.float32 else dtype != torch.float64
    if major < 7 or dtype != torch.float16:
        return False
    return not any(part in torch.cuda.get_device_name(device) for part in _NO_TENSOR_CORES)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Half precision only on tensor cores. Without them it gains little, and GTX 16 GPUs give NaNs in it."""
    halves = (dtype for dtype in (torch.bfloat16, torch.float16) if uses_tensor_cores(device, dtype))
    return next(halves, torch.float32)


def preferred_layout(device: torch.device, dtype: torch.dtype) -> torch.memory_format:
    """cuDNN's kernels for tensor cores read channels_last, as fastdet's for the CPU do. Its others read NCHW."""
    # torch.compile cannot read the TF32 setting, and picks the layouts inside its graph itself.
    suits = device.type == "cpu" or torch.compiler.is_compiling() or uses_tensor_cores(device, dtype)
    return torch.channels_last if suits else torch.contiguous_format


def convolution_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """What a convolution with weights in `dtype` runs in, here and now."""
    autocast = device.type == "cuda" and dtype != torch.float64 and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if autocast else dtype


@contextmanager
def changed(flags: object, **values: object) -> Iterator[None]:
    """Sets some of torch's `flags` for a while. Its own `cudnn.flags` would also reset every flag that is not named."""
    before = {name: getattr(flags, name) for name, value in values.items() if getattr(flags, name) != value}
    try:
        for name in before:
            setattr(flags, name, values[name])
        yield
    finally:
        for name, value in before.items():
            setattr(flags, name, value)
