"""Compiles the kernels. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import cuda_plan, extensions, toolchain

CUDA = Extension("fastdet.ops._cuda", [], py_limited_api=True)
CPU = [Extension(f"fastdet.ops._cpu_{name}", [], py_limited_api=True) for name in extensions.instruction_sets()]


class BuildKernels(build_ext):
    def run(self) -> None:
        toolchain.require_host_tools()
        self.plan = cuda_plan.make()
        if self.plan is None:
            self.warn("fastdet is built for the CPU only. See docs/install.md.")
            self.extensions = CPU
        super().run()
        built = {Path(self.get_ext_fullpath(extension.name)) for extension in self.extensions}
        for earlier in set(next(iter(built)).parent.glob("_c*.so")) - built:  # Python could load it with the new ones
            earlier.unlink()

    def build_extensions(self) -> None:
        torch = toolchain.find_torch()
        if torch is None:
            raise SystemExit("fastdet compiles against the headers of torch 2.10 or newer. Install that first.")
        cuda = [extensions.cuda_module(torch, self.plan.nvcc, self.plan.architectures)] if self.plan else []
        files = extensions.build(cuda + extensions.cpu_modules(torch))  # the slowest compiles start first
        for extension, file in zip(self.extensions, files, strict=True):
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(file), str(target))


setup(
    ext_modules=[CUDA, *CPU],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
