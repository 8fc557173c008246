"""Compiles the kernels. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import extensions, toolchain

torch = toolchain.find_torch()
nvcc = toolchain.find_nvcc()


def modules(torch: toolchain.Torch) -> list[extensions.Module]:
    cuda = [extensions.cuda_module(torch, nvcc, toolchain.choose_architectures(nvcc))] if nvcc else []
    return cuda + extensions.cpu_modules(torch)  # the slowest compiles start first


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        if torch is None:
            raise SystemExit("fastdet compiles against the headers of torch 2.10 or newer. Install that first.")
        if nvcc is None:
            self.warn("No nvcc was found, so fastdet is built for the CPU only. See docs/install.md.")
        for extension, file in zip(self.extensions, extensions.build(modules(torch)), strict=True):
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(file), str(target))


# With no torch yet, pip runs this file once more, after fetching the one that `setup_requires` asks for.
setup(
    ext_modules=[Extension(f"fastdet.ops.{module.name}", []) for module in modules(torch)] if torch else [],
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[] if torch else ["torch>=2.10"],
)
