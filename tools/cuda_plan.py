"""Decides which nvcc compiles the CUDA kernels and for which GPUs, or stops with the commands that make it possible."""

import os
import platform
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tools import gpus, toolchain

# Without a GPU to look at: every generation from Pascal that nvcc knows. Each also runs on its later minor versions.
COMMON_ARCHITECTURES = (61, 70, 75, 80, 90, 100, 120)
OLDEST_IN_CUDA_13 = 75
NEWEST_IN_CU126 = 90

# The local version makes pip replace a torch of the same release. 2.14 is the last one with CUDA 12 wheels.
TORCH_CU126 = (
    "pip install torch==2.14.1+cu126 torchvision==0.29.1+cu126 --extra-index-url https://download.pytorch.org/whl/cu126"
)
TORCH_CU128 = "pip install torch==2.10.0 torchvision==0.25.0"
# PyPI has no nvcc 12. With a GCC and glibc headers of its own, this one does not mind how new the system's are.
CREATE_CUDA_12 = "create -y -p ~/cuda12 -c conda-forge cuda-nvcc=12.9 gxx=12 sysroot_linux-64=2.28"
USE_CUDA_12 = "export CUDA_HOME=~/cuda12 CXX=~/cuda12/bin/g++"
INSTALL = "pip install -e ."


@dataclass(frozen=True)
class Plan:
    nvcc: str
    architectures: list[int]


@dataclass(frozen=True)
class _Survey:
    driver: gpus.Driver
    listed: list[int]
    nvcc: str | None  # the first that is usable
    faults: list[str]  # of the ones before it

    @property
    def wanted(self) -> list[int]:
        return self.listed or self.driver.capabilities

    @property
    def against_cuda_13(self) -> list[str]:
        """Why PyPI's nvcc and torch, which are both CUDA 13, do not serve."""
        reasons = []
        if self.wanted and min(self.wanted) < OLDEST_IN_CUDA_13:
            reasons.append(f"sm_{min(self.wanted)} needs CUDA 12, and PyPI's nvcc and torch are CUDA 13.")
        if self.driver.cuda == 12:
            reasons.append("The NVIDIA driver runs CUDA 12. PyPI's nvcc and torch need driver 580 or newer.")
        return reasons


def requirements() -> list[str]:
    """What pip must fetch for the CUDA kernels. It is asked before anything large is downloaded or compiled."""
    survey = _survey()
    if survey is None:
        return []
    if survey.nvcc is not None:
        _require_suitable_torch(survey)
        return []
    if not survey.wanted or survey.against_cuda_13 or os.environ.get("CUDA_HOME"):
        _stop_without_nvcc(survey)
    return [_pypi_nvcc()]


def make() -> Plan | None:
    """None stands for a CPU-only build: either it was asked for, or there is no sign of CUDA on this machine."""
    survey = _survey()
    if survey is None:
        return None
    if survey.nvcc is None:
        _stop_without_nvcc(survey)
    known = toolchain.known_architectures(survey.nvcc)
    wanted = survey.wanted or [architecture for architecture in COMMON_ARCHITECTURES if architecture in known]
    # A GPU newer than nvcc runs the PTX of the newest architecture that nvcc knows.
    return Plan(survey.nvcc, sorted({max(code for code in known if code <= each) for each in wanted}))


def _pypi_nvcc() -> str:
    """13.0 is torch's own CUDA, so pip can fetch both together. Before 13.2, the headers clash with glibc 2.42's."""
    glibc = [int(part) for part in platform.libc_ver()[1].split(".") if part]
    return "cuda-toolkit[nvcc,cccl]" + (">=13.2.2,<14" if glibc >= [2, 42] else "==13.0.*")


def _cpu_only() -> bool:
    value = os.environ.get("FASTDET_CPU_ONLY", "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"FASTDET_CPU_ONLY is {value!r}. Set it to 1 or 0.")
    return value == "1"


def _survey() -> _Survey | None:
    if _cpu_only():
        return None
    driver = gpus.find_driver()
    if driver.cuda is not None and driver.cuda < 12:
        _stop([f"The NVIDIA driver runs CUDA {driver.cuda} at most."], "Update it to 580 or newer, then:", [INSTALL])
    listed = gpus.listed_architectures(driver)
    faults: list[str] = []
    for nvcc in toolchain.find_nvccs():
        fault = _fault(nvcc, listed or driver.capabilities, driver)
        if fault is None:
            return _Survey(driver, listed, nvcc, faults)
        faults.append(f"{nvcc} {fault}")
    return _Survey(driver, listed, None, faults) if listed or driver.capabilities or driver.error or faults else None


def _fault(nvcc: str, wanted: list[int], driver: gpus.Driver) -> str | None:
    version = toolchain.nvcc_version(nvcc)
    if version is None:
        return "does not run."
    if version < 12:
        return f"is CUDA {version}, which has no C++20."
    if driver.cuda is not None and version > driver.cuda:
        return f"is CUDA {version}, which the NVIDIA driver is too old for."
    if wanted and min(wanted) < min(toolchain.known_architectures(nvcc)):
        return f"cannot compile for sm_{min(wanted)}."
    error = toolchain.compile_error(nvcc)
    return None if error is None else f"does not compile on this system: {error}"


def _require_suitable_torch(survey: _Survey) -> None:
    """Kernels are no use beside a torch that cannot run on the GPU. A build for listed GPUs may be for elsewhere."""
    if survey.listed or not survey.wanted or not survey.against_cuda_13:
        return
    torch = toolchain.find_torch()
    # uv hides the environment's torch from the build. Setting CUDA_HOME, as the advice does, gets past that.
    unsuitable = (torch.cuda or 0) > 12 if torch else not os.environ.get("CUDA_HOME")
    if unsuitable:
        home = shlex.quote(str(Path(str(survey.nvcc)).parent.parent))
        commands = [*_get_torch(survey), f"CUDA_HOME={home} {INSTALL}"]
        _stop(survey.against_cuda_13, "Install torch's CUDA 12 build first:", commands)


def _get_torch(survey: _Survey) -> list[str]:
    torch = toolchain.find_torch()
    if not survey.against_cuda_13 or not survey.driver.capabilities or (torch and torch.cuda == 12):
        return []
    return [TORCH_CU126 if min(survey.driver.capabilities) <= NEWEST_IN_CU126 else TORCH_CU128]


def _stop_without_nvcc(survey: _Survey) -> NoReturn:
    reasons = [*survey.against_cuda_13, *(survey.faults or ["No nvcc was found."])]
    unset = ["unset CUDA_HOME"] if os.environ.get("CUDA_HOME") else []
    if not survey.wanted:
        reasons.append(survey.driver.error or "No GPU was found to fetch an nvcc for.")
        _stop(reasons, "Name the GPUs to build for, in place of 8.6:", [*unset, f"TORCH_CUDA_ARCH_LIST=8.6 {INSTALL}"])
    has_pypi_nvcc = any("nvidia/cu13" in fault for fault in survey.faults)
    if not survey.against_cuda_13 and not has_pypi_nvcc:
        _stop(reasons, "pip's isolated build fetches nvcc from PyPI:", [*unset, INSTALL])
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    source = "" if conda else ", by micromamba (https://mamba.readthedocs.io)"
    commands = [*_get_torch(survey), f"{conda or 'micromamba'} {CREATE_CUDA_12}", f"{USE_CUDA_12} && {INSTALL}"]
    _stop(reasons, f"Get CUDA 12 and a compiler that it accepts{source}:", commands)


def _stop(reasons: list[str], remedy: str, commands: list[str]) -> NoReturn:
    lines = ["fastdet cannot be built for the GPU.", *(f"- {reason}" for reason in reasons), "", remedy]
    lines += [f"    {command}" for command in commands]
    lines += ["", "Or build for the CPU only:", f"    FASTDET_CPU_ONLY=1 {INSTALL}", "", "See docs/install.md."]
    raise SystemExit("\n".join(lines))
