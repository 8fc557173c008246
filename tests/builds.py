"""Builds of the kernels that stand in for the installed CPU module during a test."""

import contextlib
import functools
import importlib.util

from fastdet.ops import _native
from tests import emulator
from tools import extensions, toolchain

SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]


def describe(name):
    torch = toolchain.find_torch()
    linker = [*extensions.CXX, *SANITIZE]
    if name == "emulated":
        return emulator.describe(torch)
    if name == "emulated-sanitized":
        return emulator.describe(torch, "_emulated_sanitized", flags=["-g1", *SANITIZE], linker=linker)
    if name == "cpu-sanitized":
        flags = ["-O1", "-g1", *SANITIZE, *extensions.INSTRUCTION_SETS[_native.instruction_set]]
        kernels = extensions.host_objects(torch, extensions.sources("*cpu.cpp"), "sanitized", flags)
        return extensions.module(torch, "_cpu_sanitized", kernels, linker)
    if name == "cpu-wide":  # the 16 lanes of AVX-512, on any processor
        return extensions.cpu_module(torch, "wide", ["-O1", "-DFASTDET_VECTOR_BYTES=64"])
    raise KeyError(name)


def prepare(*names):
    extensions.build([describe(name) for name in names])


def load(module):
    (file,) = extensions.build([module])
    spec = importlib.util.spec_from_file_location(module.name, file)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@functools.cache
def kernels(name):
    if name in ("cpu-portable", "cpu-avx2"):
        return importlib.import_module(f"fastdet.ops._{name.replace('-', '_')}")
    return load(describe(name))


_in_use = [_native.cpu]


@contextlib.contextmanager
def using(module):
    """Sends fastdet's ops on CPU tensors to this module's kernels."""
    _in_use[-1].unregister_kernels()
    module.register_kernels()
    _in_use.append(module)
    try:
        yield
    finally:
        _in_use.pop().unregister_kernels()
        _in_use[-1].register_kernels()
