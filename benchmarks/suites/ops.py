"""Times each fastdet op beside every installed peer, after checking that they compute the same thing."""

import argparse
import dataclasses

from cases import CASES
from harness import options
from harness.case import COMPILED, Case, Suite
from harness.targets import Target

PEERS = ("torchvision", "mmcv", "deformops", "scipy", "torch-hungarian", "ultralytics", "mmdet", "eager", COMPILED)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", nargs="+", type=options.factor, default=[1], help="multiply each size by these")
    options.add_ssd_outputs(parser)


def cases(args: argparse.Namespace) -> list[Case]:
    """On a GPU every op should also keep up with the compiler. `conv3x3` has a kernel for CPUs alone."""
    wanted = [case for case in CASES.values() if args.device.type == "cpu" or not case.name.startswith("conv3x3")]
    return [dataclasses.replace(case, gpu=[*case.gpu, Target(COMPILED, 1)]) for case in wanted]


SUITE = Suite(cases, add_options, PEERS, ["torch-hungarian"], cpu_seconds=1.5, gpu_seconds=0.3)
