"""Tensor-core kernels for sm_80 and newer. Only this package's modules import triton, and they load on first use."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig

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
    return _launcher_obstacle()


def _launcher_obstacle() -> str | None:
    """Triton compiles a Python extension before its first launch. This looks where `triton.runtime.build` does."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return f"needs a C compiler to build Triton's launcher, and found no {' or '.join(map(repr, names))}"
    headers = sysconfig.get_path("include", "posix_prefix")
    probe = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    if subprocess.run(probe, input=b"#include <Python.h>\n", capture_output=True).returncode != 0:
        return f"needs Python's and the C library's headers to build Triton's launcher: {compiler} fails on Python.h"
    return None


def allows_tf32() -> bool:
    """Whether torch's own fp32 convolutions may round their operands to TF32, as they do by default."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # cuDNN and cuBLAS obey it whatever torch asks for
        return False
    # Reading these resolves what they inherit and what the `allow_tf32` flags set, and unlike those it never raises.
    library = torch.backends.cudnn.conv if torch.backends.cudnn.enabled else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return library.fp32_precision == "tf32"
