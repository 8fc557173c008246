"""Runs a program on an existing build of GPGPU-Sim, as a GTX 1080 or as a Volta with 80 SMs."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from programs import BenchmarkError

ARCHITECTURE = 61  # the Volta runs the same PTX
PASCAL = "configs/tested-cfgs/SM6_TITANX/gpgpusim.config"
VOLTA = "configs/tested-cfgs/SM7_QV100/gpgpusim.config"

# SMs and memory channels of the GTX 1080. A channel has 40 GB/s and 256 KB of L2. Every case gets the whole Volta.
GPUS = {"kWholeGpu": (20, 8), "kQuarterGpu": (5, 2), "kOneSm": (1, 1)}
VOLTA_SIZE = (80, 32)

OPTIONS = {"gpgpu_kernel_launch_latency": "0", "enable_ptx_file_line_stats": "0", "gpgpu_memlatency_stat": "0"}
GTX_1080_OPTIONS = {
    "gpgpu_clock_domains": "1607.0:1607.0:1607.0:2500.0",
    # Add, max, multiply, multiply-add, divide, shuffle. Pascal needs three instructions to multiply, and 30 to divide.
    "ptx_opcode_latency_int": "4,13,13,13,145,32",
    "ptx_opcode_initiation_int": "1,1,3,3,30,4",
    # The built-in crossbar, which fits any number of SMs.
    "network_mode": "2",
    "icnt_in_buffer_limit": "512",
    "icnt_out_buffer_limit": "512",
    "icnt_subnets": "2",
    "icnt_arbiter_algo": "1",
}


@dataclass(frozen=True)
class Simulator:
    library: Path
    published: str  # the configuration that comes with it
    toolkit: Path
    volta: bool

    @classmethod
    def find(cls, folder: Path, nvcc: str, volta: bool = False) -> "Simulator":
        published = VOLTA if volta else PASCAL
        if not (folder / published).is_file():
            raise BenchmarkError(f"{folder} is not a GPGPU-Sim folder: it has no {published}")
        libraries = [file.resolve() for file in folder.rglob("libcudart.so") if file.is_file()]
        if not libraries:
            raise BenchmarkError(f"GPGPU-Sim in {folder} is not built: it has no libcudart.so")
        toolkit = Path(nvcc).parent.parent
        if not (toolkit / "bin/cuobjdump").exists():
            raise BenchmarkError(f"GPGPU-Sim needs cuobjdump beside {nvcc}")
        newest = max(libraries, key=lambda file: file.stat().st_mtime)
        return cls(newest, (folder / published).read_text("utf-8"), toolkit, volta)

    def configuration(self, gpu: str) -> str:
        """Of two lines for one option, the simulator takes the later."""
        multiprocessors, channels = VOLTA_SIZE if self.volta else GPUS[gpu]
        scaled = {} if self.volta else GTX_1080_OPTIONS
        options = {**OPTIONS, **scaled, "gpgpu_n_clusters": multiprocessors, "gpgpu_n_mem": channels}
        return "\n".join([self.published, *(f"-{name} {value}" for name, value in options.items()), ""])

    def run(self, command: Sequence[str | Path], gpu: str) -> "subprocess.CompletedProcess[str]":
        with tempfile.TemporaryDirectory() as folder:  # it reads its configuration there, and leaves many files
            Path(folder, "gpgpusim.config").write_text(self.configuration(gpu), "utf-8")
            Path(folder, "libcudart.so.12").symlink_to(self.library)
            environment = {
                **os.environ,
                "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
                "CUDA_INSTALL_PATH": str(self.toolkit),
                "CUOBJDUMP_SIM_FILE": "unused",  # as in its setup_environment: any value selects the way of CUDA 6 on
            }
            return run_program([*command, "--simulated"], folder, environment)


def run_program(
    command: Sequence[str | Path], folder: str | None = None, environment: dict[str, str] | None = None
) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
