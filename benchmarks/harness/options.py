"""The command line of every benchmark."""

import argparse
import fnmatch
import math
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

from fastdet.devices import pick_device, uses_tensor_cores
from fastdet.errors import FastdetError
from harness.case import ONNX, Setting, Suite
from harness.inputs import read_ssd_outputs
from harness.machine import installed

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
# What each optional peer needs. mmcv-lite has no compiled ops, and MMDetection needs them.
NEEDS = {"mmcv": ["mmcv._ext"], "mmdet": ["mmdet", "mmcv._ext"], ONNX: [ONNX, "onnxscript"]}
NEEDS |= {name: [name] for name in ("deformops", "scipy", "transformers", "ultralytics")}
NEEDS["torch-hungarian"] = ["torch_linear_assignment"]


def parse(suite: Suite, description: str | None, arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """The shared options and the suite's own. `device` becomes a `torch.device`, and `peers` those that will run."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names, or patterns such as 'nms*' (default: all)")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--dtype", nargs="+", choices=DTYPES, help="default: float32, and on tensor cores float16 too")
    add("--threads", type=positive_int, help="CPU threads (default: PyTorch's choice)")
    add("--seconds", type=duration, help=f"for each case (default: {suite.cpu_seconds}; on a GPU, {suite.gpu_seconds})")
    add("--rounds", type=positive_int, default=suite.rounds, help="fewest turns, whatever the budget")
    add("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR", help="for results (default: %(default)s)")
    add("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    add("--skip", type=whole_number, default=0, help=argparse.SUPPRESS)  # the jobs of a process whose CUDA failed
    if suite.peers:
        add("--peers", nargs="+", metavar="NAME", help=f"any of {', '.join(suite.peers)} (default: all that can run)")
        add("--compile-jobs", type=whole_number, metavar="N", help="processes that compile ahead; 0 for none")
        add("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
        add("--shard", type=whole_number, nargs=2, help=argparse.SUPPRESS)  # one of those processes, and their number
    parser.set_defaults(peers=None, compile_jobs=None, compile_only=False, shard=None, scale=[1], ssd_outputs=None)
    suite.add_options(parser)
    args = parser.parse_args(arguments)
    args.device = pick_device(args.device)
    if args.device.type not in ("cpu", "cuda"):
        raise FastdetError(f"--device must be cpu or cuda, where fastdet has kernels, not {args.device}")
    able = [peer for peer in suite.peers if all(map(installed, NEEDS.get(peer, [])))]
    usual = [peer for peer in able if args.device.type == "cuda" or peer not in suite.gpu_peers]
    args.peers = pick_names(args.peers, suite.peers, "--peers") if args.peers else usual
    if absent := [peer for peer in args.peers if peer not in able]:
        raise FastdetError(f"--peers names {' and '.join(absent)}, which this environment does not have")
    return args


def add_ssd_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ssd-outputs", type=Path, metavar="FILE.npz", help="a real SSD's boxes and scores, for NMS")


def settings(suite: Suite, args: argparse.Namespace) -> list[Setting]:
    """One for each dtype and scale."""
    on_gpu = args.device.type == "cuda"
    usual = suite.gpu_dtypes if uses_tensor_cores(args.device, torch.float16) else [torch.float32]
    seconds = args.seconds if args.seconds is not None else suite.gpu_seconds if on_gpu else suite.cpu_seconds
    ssd_outputs = read_ssd_outputs(args.ssd_outputs) if args.ssd_outputs else None
    return [
        Setting(args.device, dtype, args.peers, scale, seconds, args.rounds, ssd_outputs)
        for dtype in ([DTYPES[name] for name in args.dtype] if args.dtype else usual)
        for scale in args.scale
    ]


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def duration(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected 0 or more seconds, not {text!r}")
    return float(text)


def factor(text: str) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 100, not {text!r}")
    return float(text)


def pick_names(words: Sequence[str], known: Collection[str], option: str) -> list[str]:
    """Those of `known` that match the names or patterns, which spaces or commas separate."""
    patterns = [name.strip() for word in words for name in word.split(",") if name.strip()]
    unknown = [pattern for pattern in patterns if not fnmatch.filter(known, pattern)]
    if unknown or not patterns:
        raise FastdetError(f"{option} takes any of {', '.join(known)}; got {', '.join(unknown) or 'nothing'}")
    return list(dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(known, pattern)))


def note(message: str) -> None:
    """Progress goes to stderr, which leaves stdout to the results."""
    print(message, file=sys.stderr, flush=True)


def run_script(main: Callable[[], int]) -> None:
    """Exit with the status of `main`, or with one line for a user's mistake."""
    try:
        sys.exit(main())
    except (FastdetError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
