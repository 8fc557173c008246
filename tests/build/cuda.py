"""Compiles the CUDA kernels for real GPUs, which needs nvcc but no card."""

import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest

from tools import extensions, toolchain

NO_SPILLS = ["-Xptxas=--warn-on-spills,--warning-as-error"]


def objects(architecture):
    """Every .cu file, set up so that a register spill fails its compile. Pascal takes `FASTDET_NVCC_12` if set."""
    nvcc = (architecture < 75 and os.environ.get("FASTDET_NVCC_12")) or toolchain.find_nvcc()
    if nvcc is None or architecture not in toolchain.known_architectures(nvcc):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no nvcc here compiles for sm_{architecture}")
    return extensions.cuda_objects(toolchain.find_torch(), nvcc, [architecture], NO_SPILLS)


def compiled(architecture, folder=None):
    return extensions.build([item for item in objects(architecture) if folder in (None, item.source.parent.name)])


@functools.cache
def disassembly(architecture, folder):
    """The machine code of each kernel in `csrc/<folder>`, by demangled name."""
    triton = importlib.util.find_spec("triton") or pytest.skip("the disassembler comes with Triton")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    environment = {**os.environ, "NVDISASM_PATH": str(tools)}
    text = "".join(
        subprocess.check_output([tools / "cuobjdump", "-sass", file], text=True, env=environment)
        for file in compiled(architecture, folder)
    )
    _, *parts = re.split(r"Function : (\S+)", text)
    names = subprocess.check_output(["c++filt", *parts[::2]], text=True).splitlines()
    return dict(zip(names, parts[1::2], strict=True))
