"""Finds the cases in the programs' sources, and builds the programs from the objects that an installation compiles."""

import contextlib
import importlib.util
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from programs import BenchmarkError
from tools import extensions, toolchain

FOLDER = Path(__file__).resolve().parent
MAIN = FOLDER / "bench.cu"


@dataclass(frozen=True)
class Case:
    name: str
    gpu: str  # a value of `Gpu` in bench.h
    source: Path


def find_cases() -> list[Case]:
    return [
        Case(name, gpu, source)
        for source in sorted(FOLDER.glob("*.cu"))
        for name, gpu in re.findall(r'^FASTDET_CASE\(\s*"([^"]+)",\s*(\w+)', source.read_text("utf-8"), re.MULTILINE)
    ]


def find_mmcv() -> Path | None:
    """The folder of mmcv's CUDA kernels, which are headers that mmcv-lite also installs."""
    spec = importlib.util.find_spec("mmcv")
    folder = Path(spec.origin).parent / "ops/csrc/common/cuda" if spec and spec.origin else None
    return folder if folder and folder.is_dir() else None


def objects(source: Path, nvcc: str, architecture: int) -> list[extensions.Object]:
    """A program's own two objects, then the kernels of each op whose header it includes."""
    kernels = extensions.cuda_objects(_torch(), nvcc, [architecture])
    variant, command = kernels[0].variant, kernels[0].command
    # mmcv's headers leave torch out when they take the build for TensorRT's.
    mmcv = find_mmcv()
    peers = ["-DFASTDET_WITH_MMCV", "-DMMCV_WITH_TRT", "-isystem", f"{mmcv},{mmcv.parent}"] if mmcv else []
    folders = set(re.findall(r'^#include "(\w+)/', source.read_text("utf-8"), re.MULTILINE)) - {"common"}
    own = [extensions.Object(source, variant, [*command, *peers]), extensions.Object(MAIN, variant, command)]
    return own + [item for item in kernels if item.source.parent.name in folders]


def build(sources: Sequence[Path], nvcc: str, architecture: int, shared_runtime: bool) -> dict[Path, Path]:
    """The program of each source. A simulator stands in for the shared CUDA runtime."""
    parts = {source: objects(source, nvcc, architecture) for source in sources}
    runtime = "shared" if shared_runtime else "static"
    programs = {source: extensions.BUILD / f"{parts[source][0].path.removesuffix('.o')}-{runtime}" for source in parts}
    link = [word for word in extensions.cuda_module(_torch(), nvcc, [architecture]).linker if "--cudart" not in word]
    with _stdout_to_stderr():
        extensions.build([item for items in parts.values() for item in items])
        for source, items in parts.items():
            files = [extensions.BUILD / item.path for item in items]
            subprocess.run(
                [*link, f"--cudart={runtime}", "--no-device-link", *files, "-o", programs[source]], check=True
            )
    return programs


def _torch() -> toolchain.Torch:
    if (torch := toolchain.find_torch()) is None:
        raise BenchmarkError("the kernels need the headers of torch 2.10 or newer, which is not installed")
    return torch


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
