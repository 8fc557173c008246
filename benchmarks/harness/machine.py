"""The hardware and software under test, and the two ceilings from which each op's floor follows."""

import importlib.metadata
import importlib.util
import platform
import re
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from harness.timing import CACHE_BYTES, device_clock, interleave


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


def versions() -> dict[str, str]:
    names = {"torch", "torchvision", "mmcv", "mmdet", "onnxruntime"}
    packages = importlib.metadata.packages_distributions()  # mmcv may be mmcv-lite, and onnxruntime its GPU build
    return {name: importlib.metadata.version(packages[name][0]) for name in sorted(names & packages.keys())}


@dataclass(frozen=True)
class Ceilings:
    """Measured rates: a large copy, counting bytes read plus written, and a large matrix product."""

    copy_gb_per_s: float
    gemm_gflop_per_s: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Ceilings":
        source = torch.rand(CACHE_BYTES // 4, device=device)
        target = source.clone()
        side = 8192 if device.type == "cuda" else 1536
        # A convolution, because on a GPU it may use tensor cores by default where an fp32 matmul may not.
        rows = torch.randn(1, side, 16, side // 16, device=device, dtype=dtype).to(memory_format=torch.channels_last)
        weight = torch.randn(side, side, 1, 1, device=device, dtype=dtype)
        calls = {
            "copy": lambda: target.copy_(source),
            "conv": lambda: torch.conv2d(rows, weight),
            "matmul": lambda: weight.flatten(1) @ weight.flatten(1),
        }
        for call in calls.values():
            call()
        timings = interleave(calls, device_clock(device), seconds=0, min_rounds=5)
        gemm_ms = min(timings["conv"].median_ms, timings["matmul"].median_ms)
        return cls(2 * CACHE_BYTES / timings["copy"].median_ms / 1e6, 2 * side**3 / gemm_ms / 1e6)

    def floor(self, moved_bytes: int, flops: int) -> tuple[float, str]:
        """The least time in milliseconds for this much traffic and arithmetic, and which of the two sets it."""
        return max(
            (moved_bytes / self.copy_gb_per_s / 1e6, "bytes"), (flops / self.gemm_gflop_per_s / 1e6, "arithmetic")
        )
