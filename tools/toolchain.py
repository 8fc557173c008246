"""Finds what the extensions are compiled with: torch's headers, the host compiler and nvcc."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

TOOLKITS = Path("/usr/local")


@dataclass(frozen=True)
class Torch:
    include: Path
    lib: Path
    cuda: int | None  # the major version that it was built for


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def package_folders() -> list[Path]:
    """Those of the environment being installed into, which pip's isolated build hides, then the build's own."""
    user = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
    return [Path(folder) for folder in (*user, sysconfig.get_path("platlib"), *site.getsitepackages(), *sys.path)]


def find_torch() -> Torch | None:
    packages = [folder / "torch" for folder in package_folders() if (folder / "torch/version.py").exists()]
    for package in packages:
        for root in (package, Path(sys.prefix)):  # conda keeps headers and libraries in its prefix
            if (root / "include/torch/csrc/stable/macros.h").exists():  # new in torch 2.10
                cuda = re.search(r"^cuda\b.*'(\d+)\.", (package / "version.py").read_text(), re.MULTILINE)
                return Torch(root / "include", root / "lib", int(cuda[1]) if cuda else None)
    return None


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def require_host_tools() -> None:
    if not shutil.which(compiler := host_compiler()[0]):
        raise SystemExit(f"fastdet needs a C++20 compiler, and there is no {compiler}. Install g++, or set CXX.")
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        raise SystemExit(f"fastdet needs Python's headers, and there is no {header}. Install python3-dev.")


def nvcc_host_flags() -> list[str]:
    """Hands `CXX` to nvcc, which takes one program: no launcher such as ccache before it, and its options apart."""
    if not os.environ.get("CXX") or os.environ.get("NVCC_CCBIN"):
        return []
    words = host_compiler()
    programs = list(takewhile(lambda word: not word.startswith("-"), words))
    options = [word.replace(",", r"\,") for word in words[len(programs) :]]
    return [f"-ccbin={shutil.which(programs[-1]) or programs[-1]}", *(f"-Xcompiler={option}" for option in options)]


def find_nvccs() -> list[str]:
    """The nvcc in `CUDA_HOME` if that is set. Else those on the PATH, in the toolkits' usual place and from PyPI."""
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=Path(home).absolute() / "bin")
        if nvcc is None:
            raise SystemExit(f"CUDA_HOME is {home}, which has no bin/nvcc. Point it at a CUDA toolkit, or unset it.")
        return [nvcc]
    wheels = [folder / "nvidia/cu13" for folder in package_folders()]
    homes = [TOOLKITS / "cuda", *sorted(TOOLKITS.glob("cuda-*"), reverse=True), *wheels]
    found = [shutil.which("nvcc"), *(shutil.which("nvcc", path=home / "bin") for home in homes)]
    return list(dict.fromkeys(filter(None, found)))


def find_nvcc() -> str | None:
    return next(iter(find_nvccs()), None)


def nvcc_version(nvcc: str) -> int | None:
    """Its major version, or None if it does not run."""
    release = re.search(r"release (\d+)\.", run(nvcc, "--version").stdout)
    return int(release[1]) if release else None


def known_architectures(nvcc: str) -> list[int]:
    return sorted(int(code) for code in re.findall(r"sm_(\d+)\b", run(nvcc, "--list-gpu-code").stdout))


def compile_error(nvcc: str) -> str | None:
    """What nvcc says to a file of nothing but CUDA's headers. Each release rejects a GCC or glibc newer than itself."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "headers.cu")
        source.write_text("#include <cuda_bf16.h>\n")
        result = run(nvcc, *nvcc_host_flags(), "-std=c++20", "-c", str(source), "-o", f"{source}.o")
    if result.returncode == 0:
        return None
    errors = [line for line in result.stdout.splitlines() if re.search("error|fatal", line)]
    return errors[0] if errors else result.stdout.strip()
