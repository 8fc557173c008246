import platform
import shutil

import pytest

from tools import gpus, toolchain

TARGETS = {
    "11.8": [35, 61, 75, 80, 86, 90],
    "12.0": [50, 60, 61, 70, 75, 80, 86, 89, 90],
    "13.0": [75, 80, 86, 90, 120],
}


class Machine:
    """Stand-ins for a driver, toolkits and torch. Nothing of the real machine's is on the PATH."""

    def __init__(self, root):
        self.root, self.packages = root, root / "packages"

    def program(self, path, script=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return str(file)

    def driver(self, *capabilities, banner="Driver Version: 580.65  CUDA Version: 13.0", folder="bin"):
        query = (
            "; ".join(f"echo {capability}" for capability in capabilities)
            or "echo 'not a valid field to query'; exit 2"
        )
        self.program(f"{folder}/nvidia-smi", f"""case "$*" in *compute_cap*) {query};; *) echo '| {banner} |';; esac""")

    def nvcc(self, release, home=".", error=None):
        targets = " ".join(f"sm_{code}" for code in TARGETS[release])
        compiles = f"echo 'In file included from headers.cu'; echo '{error}' >&2; exit 1" if error else "true"
        version = f"echo 'Cuda compilation tools, release {release}, V{release}.1'"
        script = f'case "$1" in --version) {version};; --list-gpu-code) echo {targets};; *) {compiles};; esac'
        return self.program(f"{home}/bin/nvcc", script)

    def torch(self, cuda):
        self.program("packages/torch/include/torch/csrc/stable/macros.h")
        (self.packages / "torch/version.py").write_text(f"__version__ = '2.14.1'\ncuda: Optional[str] = {cuda!r}\n")

    def remove_torch(self):
        shutil.rmtree(self.packages / "torch")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It starts with a C++ compiler and PyPI's torch."""
    machine = Machine(tmp_path)
    machine.program("bin/c++")
    machine.torch("13.0")
    for name in ("CUDA_HOME", "CXX", "NVCC_CCBIN", "TORCH_CUDA_ARCH_LIST", "FASTDET_CPU_ONLY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(gpus, "WSL_DRIVER", str(tmp_path / "wsl"))
    monkeypatch.setattr(toolchain, "TOOLKITS", tmp_path / "local")
    monkeypatch.setattr(toolchain, "package_folders", lambda: [machine.packages, tmp_path / "isolated"])
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.39"))
    return machine
