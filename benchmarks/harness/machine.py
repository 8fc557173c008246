"""The hardware and software under test, and the two ceilings from which each op's floor follows."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from harness.timing import CACHE_BYTES, Call, event_ms, wall_seconds


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    threads = torch.get_num_threads()
    return (
        f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{threads} thread{'s' * (threads > 1)}"
    )


def installed(module: str) -> bool:
    """Without importing its package, which may take long or fail."""
    package, _, inner = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not inner:
        return spec is not None
    return PathFinder.find_spec(inner, spec.submodule_search_locations) is not None


@functools.cache
def _installed_versions() -> dict[str, str]:
    """Of torch, and of the libraries that some case may time. mmcv may be mmcv-lite, and onnxruntime its GPU build."""
    wanted = {"torchvision", "triton", "mmcv", "mmcv-lite", "mmdet", "onnxruntime", "onnxruntime-gpu", "deformops"}
    wanted |= {"transformers", "ultralytics", "sahi", "pycocotools"}
    found = {"torch": str(torch.__version__)}
    for name in sorted(wanted):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def versions() -> dict[str, str]:
    """Of those libraries that this process has imported."""
    return {name: version for name, version in _installed_versions().items() if name.partition("-")[0] in sys.modules}


@functools.cache
def commit() -> str | None:
    """The checkout's commit. A copy that has no history may name it in `FASTDET_COMMIT`."""
    if named := os.environ.get("FASTDET_COMMIT"):
        return named
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def cores() -> int:
    return len(os.sched_getaffinity(0))


def floor_ms(moved_bytes: int, flops: int, device: torch.device, dtype: torch.dtype) -> float:
    """The least time for this much traffic and arithmetic."""
    bytes_per_ms, flops_per_ms = _ceilings(device, dtype)
    return max(moved_bytes / bytes_per_ms, flops / flops_per_ms)


@functools.cache
def _ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The rates of a large copy, counting bytes read plus written, and of a large matrix product."""
    source = torch.rand(CACHE_BYTES // 4, device=device)
    target = source.clone()
    side = 8192 if device.type == "cuda" else 1536
    # A convolution, because on a GPU it may use tensor cores by default where an fp32 matmul may not.
    rows = torch.randn(1, side, 16, side // 16, device=device, dtype=dtype).to(memory_format=torch.channels_last)
    weight = torch.randn(side, side, 1, 1, device=device, dtype=dtype)

    def best_ms(call: Call) -> float:
        return min(event_ms(call) if device.type == "cuda" else wall_seconds(call, device) * 1e3 for _ in range(5))

    gemm_ms = min(best_ms(lambda: torch.conv2d(rows, weight)), best_ms(lambda: weight.flatten(1) @ weight.flatten(1)))
    return 2 * CACHE_BYTES / best_ms(lambda: target.copy_(source)), 2 * side**3 / gemm_ms
