"""Finds what the extensions are compiled with: torch's headers, nvcc, and the GPU architectures to compile for."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# Without a GPU to look at: every generation from Pascal that nvcc knows. Each also runs on its later minor versions.
COMMON_ARCHITECTURES = (61, 70, 75, 80, 90, 100, 120)


@dataclass(frozen=True)
class Torch:
    include: Path
    lib: Path


def find_torch() -> Torch | None:
    """The torch of the environment being installed into, which pip's isolated build hides from `import`."""
    packages = [Path(sysconfig.get_path("platlib")) / "torch"]
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        packages.append(Path(spec.origin).parent)
    for package in filter(Path.is_dir, packages):
        for root in (package, Path(sys.prefix)):  # conda keeps headers and libraries in its prefix
            if (root / "include/torch/csrc/stable/macros.h").exists():  # new in torch 2.10
                return Torch(root / "include", root / "lib")
    return None


def find_nvcc() -> str | None:
    """The nvcc in `CUDA_HOME` if that is set, else the one on the PATH or in the toolkit's usual place."""
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=Path(home) / "bin")
        if nvcc is None:
            raise SystemExit(f"CUDA_HOME is {home}, which has no bin/nvcc. Point it at a CUDA toolkit, or unset it.")
        return nvcc
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def _installed_gpus() -> list[int]:
    if not shutil.which("nvidia-smi"):
        return []
    report = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", report, re.MULTILINE)]


def _parse_architectures(text: str) -> list[int]:
    architectures = []
    for entry in text.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}. Give compute capabilities, such as '6.1;9.0'.")
        architectures.append(int(match[1] + match[2]))
    return architectures


def known_architectures(nvcc: str) -> list[int]:
    return sorted(int(code) for code in re.findall(r"sm_(\d+)\b", _output(nvcc, "--list-gpu-code")))


def choose_architectures(nvcc: str) -> list[int]:
    """Those of `TORCH_CUDA_ARCH_LIST`, else those of this machine's GPUs, else the common ones."""
    known = known_architectures(nvcc)
    if not known:
        raise SystemExit(f"{nvcc} does not run, or is too old. Set CUDA_HOME to a CUDA 12 or 13 toolkit.")
    wanted = _parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or _installed_gpus()
    if not wanted:
        return [architecture for architecture in COMMON_ARCHITECTURES if architecture in known]
    if min(wanted) < known[0]:
        raise SystemExit(
            f"{nvcc} cannot compile for sm_{min(wanted)}: its oldest target is sm_{known[0]}. "
            "Set CUDA_HOME to a CUDA 12 toolkit; docs/install.md shows how to get one."
        )
    # A card newer than nvcc runs the PTX of the newest architecture that nvcc knows.
    return sorted({max(code for code in known if code <= architecture) for architecture in wanted})
