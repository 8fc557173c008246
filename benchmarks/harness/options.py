"""Command-line options that both scripts take."""

import argparse
import math
import sys
from collections.abc import Callable, Collection, Sequence

import torch

from fastdet.devices import pick_device
from fastdet.errors import FastdetError

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="of weights and features (default: float32)")
    parser.add_argument("--threads", type=positive_int, help="CPU threads (default: PyTorch's choice)")
    return parser


def set_up(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    """Apply the shared options."""
    device = pick_device(args.device)
    if device.type not in ("cpu", "cuda"):
        raise FastdetError(f"--device must be cpu or cuda, where fastdet has kernels, not {args.device}")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True
    if args.threads:
        torch.set_num_threads(args.threads)
    return device, DTYPES[args.dtype]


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
    """Names separated by spaces or commas, each of them in `known`."""
    names = list(dict.fromkeys(name.strip() for word in words for name in word.split(",") if name.strip()))
    unknown = [name for name in names if name not in known]
    if unknown or not names:
        raise FastdetError(f"{option} takes any of {', '.join(known)}; got {', '.join(unknown) or 'nothing'}")
    return names


def note(message: str) -> None:
    """Progress goes to stderr, which leaves stdout to the results."""
    print(message, file=sys.stderr, flush=True)


def run_script(main: Callable[[], int]) -> None:
    """Exit with the status of `main`, or with one line for a user's mistake."""
    try:
        sys.exit(main())
    except (FastdetError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
