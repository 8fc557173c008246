"""What was built, and what will run on this machine."""

import platform

import torch

from fastdet._version import __version__
from fastdet.ops import _native
from fastdet.ops.gpu_support import gpu_problem


def describe_installation() -> dict[str, str]:
    """Lines of text by topic."""
    built = [name for name in ("portable", "avx2", "avx512") if _native.is_built(f"_cpu_{name}")]
    lines = {
        "fastdet": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"),
        "CPU kernels": f"{', '.join(built)}; compiler {_native.cpu.build_info()['compiler']}",
        "CUDA kernels": _cuda_kernels(),
        "cpu": f"runs the {_native.instruction_set} kernels, threads: {torch.get_num_threads()}",
    }
    if not torch.cuda.is_available():
        return lines | {"cuda": "torch finds no GPU"}
    return lines | {f"cuda:{index}": _gpu(index) for index in range(torch.cuda.device_count())}


def _cuda_kernels() -> str:
    if _native.cuda is not None:
        return "{architectures}; CUDA {cuda}".format(**_native.cuda.build_info())
    return "built, but this torch has no CUDA" if _native.is_built("_cuda") else "not built; see docs/install.md"


def _gpu(index: int) -> str:
    return gpu_problem(index) or f"{torch.cuda.get_device_name(index)} runs the CUDA kernels"
