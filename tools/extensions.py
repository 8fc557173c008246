"""Describes the extension modules and compiles them with ninja, for setup.py and for the tests."""

import fcntl
import os
import platform
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ninja

from tools.toolchain import Torch, host_compiler, nvcc_host_flags

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
BUILD = ROOT / "build" / "native"
PRECOMPILED = "common/precompiled.h"
CXX = host_compiler()

STANDARD = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# No contraction: IoU is compared with thresholds, so it must round alike in every build.
HOST = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
WARNINGS = ["-Wall", "-Wno-psabi", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized"]  # GCC 12's intrinsics trip it
INSTRUCTION_SETS = {
    "portable": ["-DFASTDET_VECTOR_BYTES=16"],
    "avx2": ["-DFASTDET_VECTOR_BYTES=32", "-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-DFASTDET_VECTOR_BYTES=64", "-mfma", "-mf16c", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


@dataclass(frozen=True)
class Object:
    source: Path
    variant: str  # a source is compiled once for each variant
    command: Sequence[str]
    header: "Object | None" = None  # precompiled

    @property
    def path(self) -> str:
        suffix = ".h.gch" if self.source.suffix == ".h" else ".o"
        return f"{self.variant}/{self.source.parent.name}/{self.source.stem}{suffix}"


@dataclass(frozen=True)
class Module:
    name: str
    objects: Sequence[Object]
    linker: Sequence[str]
    libraries: Sequence[str]

    @property
    def path(self) -> str:
        return f"{self.name}.abi3.so"


def sources(pattern: str) -> list[Path]:
    return sorted(CSRC.glob(f"*/{pattern}"))


def host_objects(torch: Torch, files: Iterable[Path], variant: str, flags: Sequence[str]) -> list[Object]:
    command = [*CXX, *STANDARD, *HOST, *WARNINGS, *flags, f"-I{variant}", f"-I{CSRC}", "-isystem", str(torch.include)]
    header = Object(CSRC / PRECOMPILED, variant, [*command, "-x", "c++-header"])
    return [Object(file, variant, [*command, "-include", PRECOMPILED], header) for file in files]


def _python_includes() -> list[str]:
    headers = Path(sysconfig.get_path("include"))
    flags = [f"-I{headers}"]
    # Debian keeps pyconfig.h among the system's headers, where a compiler with its own sysroot does not look.
    if any(headers.parent.glob(f"*/{headers.name}/pyconfig.h")):
        flags += ["-idirafter", str(headers.parent)]
    return flags


def module(torch: Torch, name: str, kernels: Sequence[Object], linker: Sequence[str] = CXX) -> Module:
    """Joins one device's kernels with the bindings and the entry point, which every module shares."""
    entry = host_objects(torch, sources("module.cpp"), "entry", ["-O0", *_python_includes()])
    folders = {CSRC / "common", *(item.source.parent for item in kernels)}
    files = [file for file in sources("binding.cpp") if file.parent in folders]
    bindings = host_objects(torch, files, "bindings", ["-O2"])
    # libtorch brings in libtorch_cuda where there is one, so a CPU-only torch can build the CUDA module too.
    options = ["--no-as-needed", f"--defsym=PyInit_{name}=PyInit__kernels"]
    libraries = [flag for option in options for flag in ("-Xlinker", option)]
    return Module(name, [*kernels, *bindings, *entry], linker, [*libraries, f"-L{torch.lib}", "-ltorch_cpu", "-ltorch"])


def cpu_module(torch: Torch, variant: str, flags: Sequence[str]) -> Module:
    return module(torch, f"_cpu_{variant}", host_objects(torch, sources("*cpu.cpp"), variant, ["-O3", *flags]))


def instruction_sets() -> list[str]:
    return list(INSTRUCTION_SETS) if platform.machine() == "x86_64" else ["portable"]


def cpu_modules(torch: Torch) -> list[Module]:
    """One module for each instruction set, so that no wider instruction can leak into a narrower build."""
    return [cpu_module(torch, name, INSTRUCTION_SETS[name]) for name in instruction_sets()]


def cuda_objects(torch: Torch, nvcc: str, architectures: Sequence[int]) -> list[Object]:
    targets = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in architectures]
    targets.append(f"-gencode=arch=compute_{max(architectures)},code=compute_{max(architectures)}")  # for later GPUs
    command = [nvcc, *STANDARD, "-O3", "-DUSE_CUDA", "--expt-relaxed-constexpr", "-Wno-deprecated-gpu-targets"]
    command += [*nvcc_host_flags(), f"-Xcompiler={','.join(HOST)}", *targets]
    command += [f"-I{CSRC}", "-isystem", str(torch.include)]
    variant = "_".join(["sm", *map(str, architectures)])
    return [Object(file, variant, command) for file in sources("*cuda.cu")]


def cuda_module(torch: Torch, nvcc: str, architectures: Sequence[int]) -> Module:
    linker = [nvcc, *nvcc_host_flags(), "--cudart=static", "-Wno-deprecated-gpu-targets", "-Xlinker=--exclude-libs=ALL"]
    if (runtime := Path(nvcc).parent.parent / "lib/libcudart_static.a").exists():
        linker.append(f"-L{runtime.parent}")  # PyPI's nvcc looks in a lib64 that it does not have
    return module(torch, "_cuda", cuda_objects(torch, nvcc, architectures), linker)


def _write_rules(file: Path, modules: Sequence[Module], objects: Sequence[Object]) -> None:
    with file.open("w") as stream:
        writer: Any = ninja.Writer(stream, width=10_000)  # type: ignore[arg-type]  # its stub is wrong
        writer.rule("compile", "$run -MD -MF $out.d -c $in -o $out", "$out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$run -shared $in -o $out $libraries", "$out")
        headers = [item.header for item in objects if item.header]
        for item in {item.path: item for item in [*objects, *headers]}.values():
            header = item.header.path if item.header else None
            writer.build(
                item.path, "compile", _relative(str(item.source)), header, variables={"run": _quoted(item.command)}
            )
        for each in modules:
            variables = {"run": _quoted(each.linker), "libraries": _quoted(each.libraries)}
            writer.build(each.path, "link", [item.path for item in each.objects], variables=variables)


def _quoted(words: Sequence[str]) -> str:
    return ninja.escape(shlex.join(map(_relative, words)))


def _relative(word: str) -> str:
    """Sources are named from the build folder, so that a checkout that is moved or copied need not compile again."""
    return re.sub(rf"^(-I)?{re.escape(str(ROOT))}/", r"\1../../", word)


def build(targets: Sequence[Module | Object]) -> list[Path]:
    """Brings the targets up to date under build/, and returns their files. `MAX_JOBS` limits the parallel compiles."""
    BUILD.mkdir(parents=True, exist_ok=True)
    modules = [target for target in targets if isinstance(target, Module)]
    objects = [target for target in targets if isinstance(target, Object)]
    jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _write_rules(BUILD / "build.ninja", modules, objects + [item for each in modules for item in each.objects])
        subprocess.run([os.path.join(ninja.BIN_DIR, "ninja"), "-C", BUILD, "-j", jobs], check=True)
    return [BUILD / target.path for target in targets]
