"""Times each fastdet op beside every installed peer, after checking that they compute the same thing.

Progress goes to stderr and the Markdown table to stdout. The table, the JSON and a chart are also written to --out.
The exit status is 1 if any two outputs differ. A missed target is shown, and is no failure.
"""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import torch._dynamo.config
import torch._functorch.config

from cases import CASES
from fastdet.errors import FastdetError
from harness import charts, options, tables
from harness.case import COMPILED, ONNX, PEERS, Case, Setting
from harness.inputs import read_ssd_outputs
from harness.machine import Ceilings, describe_device, installed, versions
from harness.measure import Record, measure

SWEEP_SCALES = (1, 3, 10)


def parse_arguments() -> argparse.Namespace:
    parser = options.make_parser(__doc__)
    parser.add_argument("--ops", nargs="+", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument(
        "--peers",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(PEERS)} (default: all that are installed; in a sweep, not {COMPILED})",
    )
    parser.add_argument("--seconds", type=options.duration, help="timing budget per case (default: 2; in a sweep, 1)")
    parser.add_argument(
        "--rounds", type=options.positive_int, help="fewest turns, whatever the budget (default: 3; in a sweep, 1)"
    )
    parser.add_argument("--scale", type=options.factor, default=1, help="multiply each op's size by this")
    parser.add_argument("--sweep", action="store_true", help="run each op at 1, 3 and 10 times its size")
    parser.add_argument(
        "--ssd-outputs", type=Path, metavar="NPZ", help="a real SSD's boxes and scores, for the NMS ops"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the JSON in place of the table")
    return parser.parse_args()


def pick_peers(args: argparse.Namespace) -> list[str]:
    # mmcv-lite has no compiled ops, and MMDetection needs them.
    needs = {"mmcv": ["mmcv", "mmcv._ext"], "mmdet": ["mmdet", "mmcv", "mmcv._ext"], ONNX: [ONNX, "onnxscript"]}
    missing = [name for name, packages in needs.items() if not all(map(installed, packages))]
    if args.peers is None:
        return [name for name in PEERS if name not in missing and not (args.sweep and name == COMPILED)]
    peers = options.pick_names(args.peers, PEERS, "--peers")
    if absent := [name for name in peers if name in missing]:
        raise FastdetError(f"--peers names {' and '.join(absent)}, which this environment does not have")
    return peers


def pick_cases(args: argparse.Namespace, peers: list[str]) -> list[Case]:
    """The named cases, or by default every case that can run."""
    cases = []
    for name in options.pick_names(args.ops or list(CASES), CASES, "--ops"):
        peer = CASES[name].ships_with
        if peer is None or (peer in peers and args.scale == 1 and not args.sweep):
            cases.append(CASES[name])
            continue
        reason = "a whole detector has one size" if peer in peers else f"it needs {peer} among the peers"
        if args.ops:
            raise FastdetError(f"cannot time {name}: {reason}")
        options.note(f"Leaving out {name}: {reason}")
    return cases


def run_case(case: Case, setting: Setting, ceilings: Ceilings, args: argparse.Namespace) -> Iterator[Record]:
    seconds = (1 if args.sweep else 2) if args.seconds is None else args.seconds
    rounds = args.rounds or (1 if args.sweep else 3)
    only: set[tuple[str, str]] = set()
    for scale in SWEEP_SCALES if args.sweep else (1,):
        sized = dataclasses.replace(setting, scale=setting.scale * scale)
        result = measure(case, sized, ceilings, seconds, rounds, only)
        yield result
        # Larger sizes are slow for the peers, so only each row's main peer goes on to them.
        entries = [entry for row in result["rows"] for entry in (row["ours"], tables.main_peer(row)) if entry]
        only = {(entry["library"], entry["variant"]) for entry in entries}


def caption(report: Record) -> str:
    software = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return f"{report['device']}, {report['dtype']}; {software}"


def as_markdown(report: Record, sweep: bool) -> str:
    results, ceilings = report["results"], report["ceilings"]
    heading = (
        f"{caption(report)}. Copy {ceilings['copy_gb_per_s']:,.1f} GB/s, "
        f"GEMM {ceilings['gemm_gflop_per_s']:,.0f} GFLOP/s."
    )
    legend = (
        "Times are medians ± half the interquartile range. Peak memory is after warm-up: fastdet's, then the peer's. "
        "The CPU targets are set for 2 threads in float32."
    )
    parts = [tables.sweep(results)] if sweep else [tables.summary(results), legend]
    return "\n\n".join([heading, *parts, *tables.problems(results)]) + "\n"


def main() -> int:
    args = parse_arguments()
    device, dtype = options.set_up(args)
    peers = pick_peers(args)
    cases = pick_cases(args, peers)
    ssd_outputs = read_ssd_outputs(args.ssd_outputs) if args.ssd_outputs else None
    setting = Setting(device, dtype, peers, args.scale, ssd_outputs)
    args.out.mkdir(parents=True, exist_ok=True)
    stem = args.out / ("sweep" if args.sweep else "ops")
    # A compiled backward pass that reuses its saved buffers could be run only once.
    torch._functorch.config.donated_buffer = False
    torch._dynamo.config.recompile_limit = 64  # one for each layout and size

    ceilings = Ceilings.measure(device, dtype)
    results: list[Record] = []
    report = {
        "device": describe_device(device),
        "dtype": str(dtype).removeprefix("torch."),
        "versions": versions(),
        "ssd_outputs": args.ssd_outputs and args.ssd_outputs.name,
        "ceilings": dataclasses.asdict(ceilings),
        "results": results,
    }
    for case in cases:
        for result in run_case(case, setting, ceilings, args):
            options.note(tables.details(result))
            results.append(result)
            # After every case, so that an interrupted run keeps what it measured.
            stem.with_suffix(".json").write_text(json.dumps(report, indent=1))
            stem.with_suffix(".md").write_text(as_markdown(report, args.sweep), encoding="utf-8")
    print(json.dumps(report, indent=1) if args.json else as_markdown(report, args.sweep))
    (charts.draw_sweep if args.sweep else charts.draw_speedups)(results, caption(report), stem.with_suffix(".png"))
    options.note(f"Wrote {stem}.json, .md and .png")
    return int(any(entry["status"] == "mismatch" for result in results for entry in result["contenders"]))


if __name__ == "__main__":
    options.run_script(main)
