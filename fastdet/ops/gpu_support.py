"""Whether torch and fastdet have code for a GPU, and what to do if not."""

import re
from collections.abc import Iterable

import torch

from fastdet.ops import _native

TORCH_CU126 = (
    "pip install torch==2.14.1+cu126 torchvision==0.29.1+cu126 --extra-index-url https://download.pytorch.org/whl/cu126"
)


def gpu_problem(device: torch.device | int | None = None) -> str | None:
    """Why this GPU cannot run fastdet and how to mend that, or None if it can."""
    major, minor = torch.cuda.get_device_capability(device)
    gpu = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    if torch.version.cuda is None:
        return f"fastdet's GPU kernels are for NVIDIA GPUs, not for {gpu}. Use the CPU."
    if not _covers(torch.cuda.get_arch_list(), 10 * major + minor):
        remedy = f"Run `{TORCH_CU126}`" if (major, minor) < (7, 5) else "Install torch's newest CUDA build"
        return f"torch {torch.__version__} has no code for {gpu}. {remedy}. See docs/install.md."
    if _native.cuda is None:
        return _native.NO_CUDA_KERNELS
    built = _native.cuda.build_info()["architectures"].split()
    if not _covers([*built, built[-1].replace("sm", "compute")], 10 * major + minor):
        return (
            f"fastdet has no code for {gpu}: it was built for {' '.join(built)}. Reinstall it with "
            f"TORCH_CUDA_ARCH_LIST={major}.{minor} set; GPUs before 7.5 need nvcc 12. See docs/install.md."
        )
    return None


def _covers(architectures: Iterable[str], capability: int) -> bool:
    """Machine code (SASS) runs on later GPUs of its own generation, and PTX on any later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    return any(
        int(code) <= capability and (kind == "compute" or int(code) // 10 == capability // 10) for kind, code in targets
    )
