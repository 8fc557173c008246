"""Loads the compiled kernels that suit this machine."""

import importlib
import importlib.util
from types import ModuleType

import torch

NO_CUDA_KERNELS = (
    "fastdet was built without its CUDA kernels. On this machine, with FASTDET_CPU_ONLY unset, reinstall fastdet: "
    "`pip install -e .` in the checkout fetches nvcc, or says how to get it. See docs/install.md."
)


def is_built(name: str) -> bool:
    return importlib.util.find_spec(f"fastdet.ops.{name}") is not None


def _load(name: str) -> ModuleType:
    try:
        module = importlib.import_module(f"fastdet.ops.{name}")
    except ImportError as error:
        raise ImportError(
            f"fastdet's compiled kernels do not load with torch {torch.__version__}: {error}. They need torch 2.10 or "
            "newer, and are compiled by `pip install -e .` in the checkout. See docs/install.md."
        ) from error
    module.register_kernels()
    return module


# torch has already asked the processor, and lets ATEN_CPU_CAPABILITY choose a narrower set.
instruction_set = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
cpu = _load(f"_cpu_{instruction_set}")
cuda = _load("_cuda") if torch.version.cuda and is_built("_cuda") else None
