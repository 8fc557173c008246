"""Tensor-core kernels for sm_80 and newer. Only this package's modules import triton, and they load on first use."""

import functools
import importlib.util
import os

import torch


@functools.cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why these kernels cannot run on `device` in `dtype`, or None if they can."""
    if dtype == torch.float64:
        return "has no float64 kernel"
    if importlib.util.find_spec("triton") is None:
        return "needs the triton package"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "needs tensors on a GPU of compute capability 8.0 or newer"
    return None


def allows_tf32() -> bool:
    """Whether torch's own fp32 convolutions may round their operands to TF32, as they do by default."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
