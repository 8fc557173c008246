"""What `pip install` does on each kind of machine: first it asks for the requirements, then it builds by the plan."""

import platform
import re

import pytest

from tools import cuda_plan, extensions
from tools.backend import get_requires_for_build_editable as requirements
from tools.cuda_plan import Plan

NVCC = "cuda-toolkit[nvcc,cccl]==13.0.*"
DRIVER_12 = "Driver Version: 550.144  CUDA Version: 12.4"
CUDA_12 = [f"micromamba {cuda_plan.CREATE_CUDA_12}", f"{cuda_plan.USE_CUDA_12} && pip install -e ."]
GCC_TOO_NEW = "host_config.h:143: error: unsupported GNU version!"


def advice(step, reason):
    """The commands that a stop gives, less the last, which always offers the CPU."""
    with pytest.raises(SystemExit, match=reason) as stop:
        step()
    *commands, last = re.findall(r"^    (.+)$", str(stop.value), re.MULTILINE)
    assert last == "FASTDET_CPU_ONLY=1 pip install -e ."
    return commands


def test_no_sign_of_cuda_builds_for_the_cpu(machine):
    assert requirements() == [] and cuda_plan.make() is None
    machine.remove_torch()
    assert requirements() == ["torch>=2.10"]


def test_the_switch_builds_for_the_cpu_beside_any_gpu(machine, monkeypatch):
    machine.driver("6.1")
    machine.nvcc("11.8")
    monkeypatch.setenv("FASTDET_CPU_ONLY", "1")
    assert requirements() == [] and cuda_plan.make() is None
    monkeypatch.setenv("FASTDET_CPU_ONLY", "no")
    with pytest.raises(SystemExit, match="FASTDET_CPU_ONLY is 'no'"):
        requirements()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda machine: machine.driver("8.6"),
        lambda machine: machine.driver("8.6", folder="wsl"),
        lambda machine: machine.driver("8.6", banner="KMD Version: 610.43  CUDA UMD Version: 13.3"),
        lambda machine: (machine.driver("8.6"), machine.nvcc("11.8")),
        lambda machine: (machine.driver("8.6"), machine.nvcc("12.0", error=GCC_TOO_NEW)),
        lambda machine: (machine.driver("8.6"), machine.program("bin/nvcc", "exit 127")),
    ],
    ids=["no nvcc", "WSL", "driver 610", "nvcc 11", "GCC too new", "broken nvcc"],
)
def test_a_gpu_without_a_usable_nvcc_gets_pypis(machine, prepare):
    prepare(machine)
    assert requirements() == [NVCC]
    assert advice(cuda_plan.make, "isolated build") == ["pip install -e ."]  # as under --no-build-isolation
    fetched = machine.nvcc("13.0", "isolated/nvidia/cu13")
    assert cuda_plan.make() == Plan(fetched, [86])


def test_a_new_glibc_gets_a_newer_nvcc(machine, monkeypatch):
    machine.driver("8.6")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.42"))
    assert requirements() == ["cuda-toolkit[nvcc,cccl]>=13.2.2,<14"]


def test_listed_gpus_get_pypis_nvcc_without_a_gpu(machine, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert requirements() == [NVCC]


def test_a_system_that_pypis_nvcc_rejects_gets_another_compiler(machine):
    machine.driver("8.6")
    machine.nvcc("13.0", "isolated/nvidia/cu13", GCC_TOO_NEW)
    assert advice(cuda_plan.make, GCC_TOO_NEW) == CUDA_12


@pytest.mark.parametrize("nvcc", [None, "13.0", "11.8"])
def test_a_gtx_1080_stops_with_the_readmes_commands_and_they_serve_it(machine, monkeypatch, nvcc):
    machine.driver("6.1")
    if nvcc:
        machine.nvcc(nvcc)
    commands = advice(requirements, "sm_61 needs CUDA 12")
    assert commands == [cuda_plan.TORCH_CU126, *CUDA_12]
    for page in ("README.md", "docs/install.md"):
        assert all(command in (extensions.ROOT / page).read_text() for command in commands)

    machine.torch("12.6")
    assert advice(requirements, "sm_61 needs CUDA 12") == CUDA_12
    created = machine.nvcc("12.0", "cuda12")
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "cuda12"))
    assert requirements() == [] and cuda_plan.make() == Plan(created, [61])


def test_the_advice_uses_the_conda_that_is_installed(machine):
    machine.driver("6.1")
    machine.program("bin/conda")
    assert advice(requirements, "sm_61")[1].startswith("conda create")


def test_a_gtx_1080_with_a_toolkit_needs_only_torch(machine, monkeypatch):
    machine.driver("6.1")
    machine.nvcc("13.0")
    older = machine.nvcc("12.0", "local/cuda-12.0")
    home = machine.root / "local/cuda-12.0"
    expected = [cuda_plan.TORCH_CU126, f"CUDA_HOME={home} pip install -e ."]
    assert advice(requirements, "sm_61 needs CUDA 12") == expected
    machine.remove_torch()
    assert advice(requirements, "sm_61 needs CUDA 12") == expected
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert requirements() == ["torch>=2.10"]  # uv's build cannot see the torch that is installed
    assert cuda_plan.make() == Plan(older, [61])


@pytest.mark.parametrize(("capability", "torch"), [("8.6", cuda_plan.TORCH_CU126), ("12.0", cuda_plan.TORCH_CU128)])
def test_cuda_13_is_not_used_under_an_older_driver(machine, capability, torch):
    machine.driver(capability, banner=DRIVER_12)
    assert advice(requirements, "driver 580") == [torch, *CUDA_12]
    machine.nvcc("13.0")
    assert advice(cuda_plan.make, "driver is too old") == [torch, *CUDA_12]


def test_a_driver_before_cuda_12_stops(machine):
    machine.driver(banner="Driver Version: 470.256  CUDA Version: 11.4")
    assert advice(requirements, "runs CUDA 11 at most") == ["pip install -e ."]


def test_a_failing_nvidia_smi_is_not_taken_for_no_gpu(machine):
    machine.program("bin/nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert advice(requirements, "version mismatch") == ["TORCH_CUDA_ARCH_LIST=8.6 pip install -e ."]
    nvcc = machine.nvcc("13.0")
    assert cuda_plan.make() == Plan(nvcc, [75, 80, 90, 120])


def test_nvcc_11_is_refused(machine, monkeypatch):
    machine.nvcc("11.8")
    assert advice(cuda_plan.make, "is CUDA 11") == ["TORCH_CUDA_ARCH_LIST=8.6 pip install -e ."]
    machine.driver("8.6")
    monkeypatch.setenv("CUDA_HOME", str(machine.root))
    assert advice(requirements, "is CUDA 11") == ["unset CUDA_HOME", "pip install -e ."]


@pytest.mark.parametrize(
    ("capabilities", "listed", "expected"),
    [
        ((), "", [61, 70, 75, 80, 90]),
        (("8.6", "9.0", "8.6"), "", [86, 90]),
        (("12.0",), "", [90]),
        (("8.6",), "7.5;8.0 9.0a+PTX", [75, 80, 90]),
        (("8.9",), "native", [89]),
        ((), "Pascal;Ampere", [60, 61, 80, 86]),
        ((), "Turing+PTX;8.9", [75, 89]),
    ],
)
def test_architectures_follow_the_list_or_else_the_gpus(machine, monkeypatch, capabilities, listed, expected):
    if capabilities:
        machine.driver(*capabilities)
    nvcc = machine.nvcc("12.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert requirements() == [] and cuda_plan.make() == Plan(nvcc, expected)


@pytest.mark.parametrize(("listed", "message"), [("Amper", "'Amper'.*Ampere"), ("native", "shows no GPU")])
def test_a_list_that_names_nothing_is_refused(machine, monkeypatch, listed, message):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(SystemExit, match=message):
        requirements()
