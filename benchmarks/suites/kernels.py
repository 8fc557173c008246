"""Times the CUDA kernels alone, in small programs that link no torch, after checking their results against the CPU.

They run on this machine's GPU, or in a simulated one.
"""

import argparse
import contextlib
import fnmatch
import os
import subprocess
from functools import cache, partial
from pathlib import Path

from harness import options
from harness.case import Case, Measured, Setting, Suite
from harness.results import OURS, Entry
from harness.targets import Bound
from programs import BenchmarkError, build, output, simulator, ssd_image
from tools import cuda_plan, gpus, toolchain

# By the first pattern that a case's name matches. They hold on a GPU and in the simulator.
TARGETS = {
    "roi-backward-crowded": Bound("speedup", 1.5, at_least=True),
    "roi-*": Bound("speedup", 2, at_least=True),
    "nms-1000*": Bound("speedup", 2, at_least=True),
    "rotated-iou": Bound("speedup", 3, at_least=True),
    "rotated-nms": Bound("speedup", 5, at_least=True),
    "rotated-roi-forward*": Bound("speedup", 2, at_least=True),
    "rotated-roi-backward*": Bound("speedup", 1, at_least=True),
    "upsample-backward*": Bound("share_of_copy", 0.7, at_least=True),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--small", action="store_true", help="use the simulator's sizes")
    parser.add_argument("--simulator", type=Path, metavar="DIR", help="a built GPGPU-Sim to run on; implies --small")
    parser.add_argument("--volta", action="store_true", help="simulate a Volta with 80 SMs in place of a GTX 1080")
    parser.add_argument("--no-peers", action="store_true", help="time neither mmcv nor the copy")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep all that each case and the simulator print")
    parser.add_argument("--programs", type=Path, metavar="DIR", help="built programs, named as their sources")
    options.add_ssd_outputs(parser)


def pick_target(simulated: bool) -> tuple[str, int]:
    """The nvcc to compile with, and the architecture to compile for."""
    if simulated:
        for nvcc in filter(None, [os.environ.get("FASTDET_NVCC_12"), *toolchain.find_nvccs()]):
            if simulator.ARCHITECTURE in toolchain.known_architectures(nvcc):
                return nvcc, simulator.ARCHITECTURE
        raise BenchmarkError("no nvcc here compiles for the simulated GTX 1080. Set CUDA_HOME to a CUDA 12 toolkit")
    driver = gpus.find_driver()
    if not driver.capabilities:
        raise BenchmarkError(f"{driver.error or 'this machine has no NVIDIA GPU'}. Without one, use --simulator DIR")
    plan = cuda_plan.make()
    if plan is None:
        raise BenchmarkError("FASTDET_CPU_ONLY is set, so no CUDA kernels are compiled")
    return plan.nvcc, min(plan.architectures)  # a newer GPU runs its PTX


def as_measured(row: output.Row, size: str) -> Measured:
    """A row's numbers are fastdet's figures, and the rest are notes."""
    if "error" in row:
        raise BenchmarkError(row["error"])
    row = {f"share_of_{row['share_of']}" if key == "share" else key: value for key, value in row.items()}
    figures = {key: value for key, value in row.items() if isinstance(value, int | float)}
    notes = {key: value for key, value in row.items() if key not in (*figures, "case", "share_of", "input")}
    return Measured(", ".join(filter(None, [size, row.get("input")])), [Entry(OURS, figures=figures)], notes)


def cases(args: argparse.Namespace) -> list[Case]:
    found, simulated = {case.name: case for case in build.find_cases()}, args.simulator is not None
    if args.volta and not simulated:
        raise BenchmarkError("--volta needs --simulator DIR")
    chosen = [found[name] for name in options.pick_names(args.cases or ["*"], found, "kernels")]
    flags = ["--small"] * (args.small or simulated) + ["--no-peers"] * args.no_peers

    @cache
    def prepare() -> tuple[dict[Path, Path], simulator.Simulator | None]:
        if args.programs:
            return {case.source: args.programs / case.source.stem for case in chosen}, None
        nvcc, architecture = pick_target(simulated)
        model = simulator.Simulator.find(args.simulator, nvcc, args.volta) if simulated else None
        if not args.no_peers and not build.find_mmcv():
            options.note("Leaving out mmcv. For its kernels: pip install --no-deps mmcv-lite")
        try:
            return build.build([case.source for case in chosen], nvcc, architecture, shared_runtime=simulated), model
        except subprocess.CalledProcessError:
            raise BenchmarkError("the programs did not compile") from None

    def run(case: build.Case, _: Setting) -> Measured:
        programs, model = prepare()
        command = [str(programs[case.source]), case.name, *flags]
        with ssd_image.offered(args.ssd_outputs) if case.name in ssd_image.CASES else contextlib.nullcontext():
            done = model.run(command, case.gpu) if model else simulator.run_program(command)
        if args.logs:
            args.logs.mkdir(parents=True, exist_ok=True)
            (args.logs / f"{case.name}.log").write_text(done.stdout, "utf-8")
        row = output.read_row(case.name, done.stdout, done.returncode, simulated)
        return as_measured(row, "small" * (args.small and not simulated))

    if not args.list:
        prepare()  # whatever stops it would stop every case
    where = f"Simulated {'Volta' if args.volta else 'GTX 1080'}" if simulated else None

    def described(case: build.Case) -> Case:
        targets = [bound for pattern, bound in TARGETS.items() if fnmatch.fnmatch(case.name, pattern)][:1]
        return Case(case.name, f"`{case.name}`", partial(run, case), targets, targets, fp32_only=True, simulator=where)

    return [described(case) for case in chosen]


SUITE = Suite(cases, add_options)
