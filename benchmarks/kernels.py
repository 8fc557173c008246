"""Times the CUDA kernels alone, in small programs that link no torch, after checking their results against the CPU.

They run on this machine's GPU, or in a simulated GTX 1080. The exit status is 1 if a result is wrong or a run fails.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # for tools

from programs import BenchmarkError, build, output, simulator, ssd_image
from tools import cuda_plan, gpus, toolchain


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="names, or patterns such as 'nms-*' (default: all)")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--small", action="store_true", help="use the simulator's sizes")
    parser.add_argument("--simulator", type=Path, metavar="DIR", help="a built GPGPU-Sim to run on; implies --small")
    parser.add_argument("--no-peers", action="store_true", help="time neither mmcv nor the copy")
    parser.add_argument(
        "--ssd-outputs", type=Path, metavar="FILE.npz", help="a real SSD's boxes and scores, for ssd-nms"
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep all that each case and the simulator print")
    parser.add_argument("--json", action="store_true", help="print a JSON list with a row for each case")
    return parser.parse_args()


def pick_cases(patterns: list[str]) -> list[build.Case]:
    cases = {case.name: case for case in build.find_cases()}
    for pattern in patterns:
        if not fnmatch.filter(cases, pattern):
            raise BenchmarkError(f"no case matches {pattern!r}. The cases are {', '.join(cases)}")
    return list(
        {name: cases[name] for pattern in patterns or ["*"] for name in fnmatch.filter(cases, pattern)}.values()
    )


def pick_target(simulated: bool) -> tuple[str, int]:
    """The nvcc to compile with, and the architecture to compile for."""
    if simulated:
        for nvcc in filter(None, [os.environ.get("FASTDET_NVCC_12"), *toolchain.find_nvccs()]):
            if simulator.ARCHITECTURE in toolchain.known_architectures(nvcc):
                return nvcc, simulator.ARCHITECTURE
        raise BenchmarkError("no nvcc here compiles for the simulated GTX 1080. Set CUDA_HOME to a CUDA 12 toolkit")
    driver = gpus.find_driver()
    if not driver.cards:
        raise BenchmarkError(f"{driver.error or 'this machine has no NVIDIA GPU'}. Without one, use --simulator DIR")
    plan = cuda_plan.make()
    if plan is None:
        raise BenchmarkError("FASTDET_CPU_ONLY is set, so no CUDA kernels are compiled")
    return plan.nvcc, min(plan.architectures)  # a newer card runs its PTX


def main() -> int:
    args = parse_arguments()
    cases = pick_cases(args.cases)
    if args.list:
        print("\n".join(case.name for case in cases))
        return 0
    simulated = args.simulator is not None
    nvcc, architecture = pick_target(simulated)
    model = simulator.Simulator.find(args.simulator, nvcc) if simulated else None
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    if not args.no_peers and not build.find_mmcv():
        print("Leaving out mmcv. For its kernels: pip install --no-deps mmcv-lite", file=sys.stderr)
    programs = build.build([case.source for case in cases], nvcc, architecture, shared_runtime=simulated)
    flags = ["--small"] * (args.small or simulated) + ["--no-peers"] * args.no_peers

    rows = []
    for case in cases:
        command = [str(programs[case.source]), case.name, *flags]
        with ssd_image.offered(args.ssd_outputs) if case.name in ssd_image.CASES else contextlib.nullcontext():
            result = model.run(command, case.gpu) if model else simulator.run_program(command)
        if args.logs:
            (args.logs / f"{case.name}.log").write_text(result.stdout, "utf-8")
        rows.append(output.read_row(case.name, result.stdout, result.returncode, simulated))
        print(output.describe(rows[-1]), file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(rows, indent=1))
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    except subprocess.CalledProcessError:
        sys.exit("error: the programs did not compile")
    except KeyboardInterrupt:
        sys.exit(130)
