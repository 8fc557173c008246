"""End-to-end speed of fastdet's detectors, each beside the same weights in plain PyTorch with torchvision's ops.

A call takes uint8 images on the host and returns detections on the host, in each image's own pixels. On a GPU the plain
network also runs in a CUDA graph, compiled and not, and the baseline is the fastest of these. Nothing is downloaded
unless --weights names a published checkpoint. The exit status is 1 if two sides' detections differ.
"""

import argparse
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastdet
from fastdet import models
from fastdet.data import list_images, read_image
from fastdet.devices import changed
from fastdet.errors import FastdetError
from harness import options, runner, workload
from harness.case import COMPILED, Case, Setting, Suite, Work
from harness.race import PEERS, Race
from harness.results import Result
from harness.targets import FASTEST, Bound, Target

GPU_TARGETS = (Target(FASTEST, 2), Bound("launches", 8), Bound("waits", 1))
COLUMNS = ("fps", "median_ms", "p95_ms", "host_ms", "device_ms", "network_ms", "postprocess_ms", "peak_mib", "calls")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--images", type=Path, metavar="DIR", help="photographs (default: generated pictures)")
    add("--models", nargs="+", metavar="NAME", help=f"default: {', '.join(workload.MODELS)}")
    add("--weights", nargs="+", default=[], metavar="CHECKPOINT", help="time these trained models")
    add("--batch", nargs="+", type=options.positive_int, help="images per call (default: 1, and on a GPU 8 too)")


def cases(args: argparse.Namespace) -> list[Case]:
    paths = list_images([args.images]) if args.images else None
    names = options.pick_names(args.models, models.NAMES, "--models") if args.models else []
    trained = {source: fastdet.load(source) for source in args.weights}
    for source, model in trained.items():
        if names and model.name not in names:
            raise FastdetError(f"{source} holds a {model.name}, which --models does not list")
    entrants: list[tuple[str, str | None]] = [(model.name, source) for source, model in trained.items()]
    entrants += [(name, None) for name in names or ([] if trained else workload.MODELS) if name not in dict(entrants)]

    @functools.cache
    def prepared(name: str, source: str | None, seconds: float) -> tuple[models.Detector, Sequence[Tensor]]:
        model = (trained[source] if source else workload.untrained(name)).to(args.device)
        pixel_range = model.config.pixel_range
        images = (read_image(path, pixel_range) for path in paths) if paths else workload.generated_images(16)
        with changed(torch.backends.cudnn, enabled=False):  # cuDNN would search, or keep its first guess for a shape
            return model, workload.choose_images(model, workload.commonest_shape(model, images), seconds, not source)

    def build(name: str, source: str | None, batch: int, setting: Setting) -> Work:
        model, images = prepared(name, source, math.inf if setting.device.type == "cuda" else setting.seconds / 4)
        work = Race(model, workload.batches_of(images, batch), setting).work
        work.notes |= {"model": name, "weights": source, "photographs": args.images and args.images.name}
        return work

    return [
        Case(f"{source or name}-batch-{batch}", name, functools.partial(build, name, source, batch), gpu=GPU_TARGETS)
        for name, source in entrants
        for batch in args.batch or ([1, workload.FULL_BATCH] if args.device.type == "cuda" else [1])
    ]


def as_row(result: Result) -> dict[str, Any]:
    """fastdet's figures, then the fastest peer's as the baseline's. What was not measured is None."""
    row = {"model": result.title, "device": result.device, "dtype": result.dtype, **result.notes, "error": result.error}
    for prefix, entries in (("", result.ours), ("baseline_", result.peers())):
        row |= {prefix + key: entries[0].figures.get(key) if entries else None for key in COLUMNS}
    if peers := result.peers():
        row |= {"baseline": peers[0].library, "baseline_layout": peers[0].variant}
    return row | {"speedup": row["fps"] / row["baseline_fps"] if row["fps"] and row["baseline_fps"] else None}


SUITE = Suite(cases, add_options, PEERS, gpu_peers=[COMPILED], cpu_seconds=20, gpu_seconds=2, rounds=1)

if __name__ == "__main__":
    options.run_script(lambda: runner.main("fps", SUITE, options.parse(SUITE, __doc__), as_row))
