"""Times other libraries' own models and calls, with and without `fastdet.patch()`.

Each work runs on the same weights and input both ways, and must give the same result before it is timed. A host that is
not installed is left out. Nothing is downloaded. MMDetection has its own script, mmdetection.py.
"""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fastdet
from harness.checks import Mismatch
from harness.machine import describe_device, installed
from harness.options import duration, make_parser, note, pick_names, run_script, set_up
from harness.tables import markdown, number
from harness.timing import Call, interleave, wall_clock
from hosted import Setting, Work

HOSTS = ("torchvision", "ultralytics", "transformers")


def measure(host: str, work: Work, device: torch.device, seconds: float) -> dict[str, Any]:
    def patched() -> Any:
        return work.call()

    def clock(call: Call) -> float:
        with fastdet.patch(host) if call is patched else contextlib.nullcontext():
            return wall_clock(device)(call)

    theirs = work.call()
    with fastdet.patch(host) as patch:
        if patch.refused:
            raise Mismatch(patch.refused[host])
        ours = work.call()
    load = work.check(ours, theirs)
    timings = interleave({"host": work.call, "patched": patched}, clock, seconds)
    before, after = timings["host"].median_ms, timings["patched"].median_ms
    return {"load": load, "host_ms": before, "patched_ms": after, "speedup": before / after, "target": work.target}


def _row(result: dict[str, Any]) -> list[str]:
    target, speedup = result["target"], result["speedup"]
    verdict = f"{target:g}×: {'met' if speedup >= target else '**missed**'}" if target else ""
    times = [number(result["host_ms"]), number(result["patched_ms"]), f"{number(speedup)}×"]
    return [result["host"], result["work"], result["load"], *times, verdict]


def main(hosts: Sequence[str] = HOSTS, description: str | None = __doc__) -> int:
    parser = make_parser(description)
    parser.add_argument("--hosts", nargs="+", default=list(filter(installed, hosts)), help=", ".join(hosts))
    parser.add_argument("--only", default="", metavar="TEXT", help="the works whose title holds this")
    parser.add_argument("--seconds", type=duration, default=3, help="for each work, beyond 5 calls a side (default: 3)")
    parser.add_argument(
        "--ssd-outputs", type=Path, metavar="FILE.npz", help="for Ultralytics' NMS (default: generated)"
    )
    parser.add_argument("--json", action="store_true", help="prints the results as JSON")
    args = parser.parse_args()
    device, dtype = set_up(args)
    if dtype != torch.float32:
        parser.error("the hosts are timed in float32 only")
    os.environ["YOLO_OFFLINE"] = "1"
    sys.modules["kernels"] = None  # type: ignore[assignment]  # transformers would take kernels.py for its own
    results, failed = [], False
    for host in pick_names(args.hosts, hosts, "--hosts"):
        for title, build in importlib.import_module(f"hosted.{host}").WORKS.items():
            if args.only.lower() in title.lower():
                note(f"{host}: {title}")
                torch.manual_seed(0)
                try:
                    figures = measure(host, build(Setting(device, args.ssd_outputs)), device, args.seconds)
                    results.append({"host": host, "work": title, **figures})
                except Mismatch as error:
                    note(f"  not timed: {error}")
                    failed = True
    if not results and not failed:
        parser.error(f"no work's title holds {args.only!r}")
    if args.json:
        print(json.dumps({"device": describe_device(device), "results": results}))
    else:
        header = ["Host", "Work", "Load", "Unpatched, ms", "Patched, ms", "Speed-up", "Target"]
        print(f"{describe_device(device)}\n\n{markdown(header, list(map(_row, results)))}")
    return int(failed)


if __name__ == "__main__":
    run_script(main)
