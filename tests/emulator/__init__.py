"""The CUDA emulator: it builds the real cuda.cu files with the host compiler and runs them on CPU tensors."""

import contextlib
import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from fastdet.ops import _native
from tools import extensions

HERE = Path(__file__).parent


def describe(torch, name="_emulated", files=None, flags=("-fsanitize=alignment",), linker=extensions.CXX):
    """The extension module that runs `files`, by default every op's CUDA kernels."""
    files = files or [file for file in extensions.sources("*cuda.cu") if file.parent.name != "common"]
    include = f"-I{HERE}"  # ahead of csrc, so that our common/launch.h is the one found
    kernels = extensions.host_objects(torch, files, name, ["-O1", "-x", "c++", include, *flags])
    runtime_flags = ["-O2", include, *(flag for flag in flags if flag != "-fsanitize=alignment")]
    runtime = extensions.host_objects(torch, [HERE / "scheduler.cpp", HERE / "device.cpp"], name, runtime_flags)
    # Ops with no CUDA kernel keep their CPU one, since the emulator's tensors are on the CPU.
    cpu_only = {file.parent for file in extensions.sources("binding_cpu.cpp")}
    cpu = extensions.cpu_module(torch, _native.instruction_set, extensions.INSTRUCTION_SETS[_native.instruction_set])
    borrowed = [item for item in cpu.objects if item.source.parent in cpu_only]
    return extensions.module(torch, name, kernels + runtime + borrowed, linker)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int  # in each block


class Emulator:
    """Counts what the emulated device was asked to do since the last `reset`."""

    def __init__(self, module):
        self._file = module.__file__
        self._library = ctypes.CDLL(self._file)
        self.reset()

    def reset(self, seed=0):
        """Zeroes the counts, and seeds the order in which blocks and threads run."""
        self._library.emulator_reset(seed)

    @contextlib.contextmanager
    def multiprocessors(self, count):
        """Inside, the device has `count` SMs."""
        before = self._library.emulator_swap_multiprocessors(count)
        try:
            yield
        finally:
            self._library.emulator_swap_multiprocessors(before)

    @contextlib.contextmanager
    def dry_run(self):
        """Yields a list that gets a `Launch` for each kernel inside. None of them runs, so any size is quick."""
        symbols = subprocess.check_output(["nm", "--demangle", self._file], text=True)
        offsets = re.findall(r"^(\w+) \w [^<\n]*?(\w+_kernel|emulator_reset)\b", symbols, re.MULTILINE)
        names = {int(offset, 16): name for offset, name in offsets}
        (known,) = (offset for offset, name in names.items() if name == "emulator_reset")
        base = ctypes.cast(self._library.emulator_reset, ctypes.c_void_p).value - known
        launches = []

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
        def record(kernel, blocks, threads):
            launches.append(Launch(names.get(kernel - base, "unnamed"), blocks, threads))

        self._library.emulator_divert(record)
        try:
            yield launches
        finally:
            self._library.emulator_divert(None)

    @property
    def launches(self):
        return self._library.emulator_launches()

    @property
    def reads(self):
        """How often the host waited for the device."""
        return self._library.emulator_reads()
