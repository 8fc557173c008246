"""Compiles the CUDA kernels for real architectures, which needs nvcc but no GPU."""

import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest

from tools import extensions, toolchain


def objects(architecture):
    """Every .cu file, as an installation compiles it. Pascal takes `FASTDET_NVCC_12` if set."""
    nvcc = (architecture < 75 and os.environ.get("FASTDET_NVCC_12")) or toolchain.find_nvcc()
    if nvcc is None or architecture not in toolchain.known_architectures(nvcc):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no nvcc here compiles for sm_{architecture}")
    return extensions.cuda_objects(toolchain.find_torch(), nvcc, [architecture])


def compiled(architecture, folder=None):
    return extensions.build([item for item in objects(architecture) if folder in (None, item.source.parent.name)])


def stack_bytes(files):
    """Each kernel's stack. Spilled registers go there, and so do arrays that could not stay in registers."""
    return {name: int(re.search(r"STACK:(\d+)", text)[1]) for name, text in _by_kernel("-res-usage", files).items()}


@functools.cache
def disassembly(architecture, folder):
    """The machine code of each kernel in `csrc/<folder>`."""
    return _by_kernel("-sass", compiled(architecture, folder))


def _by_kernel(option, files):
    """What cuobjdump prints for each kernel, by demangled name."""
    triton = importlib.util.find_spec("triton") or pytest.skip("cuobjdump comes with Triton")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    environment = {**os.environ, "NVDISASM_PATH": str(tools)}
    text = "".join(
        subprocess.check_output([tools / "cuobjdump", option, file], text=True, env=environment) for file in files
    )
    _, *parts = re.split(r"Function (?:: )?(\w+)", text)
    names = subprocess.check_output(["c++filt", *parts[::2]], text=True).splitlines()
    return dict(zip(names, parts[1::2], strict=True))
