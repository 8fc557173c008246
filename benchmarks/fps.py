"""End-to-end speed of fastdet's detectors, each beside the same weights in eager PyTorch with torchvision's ops.

A call takes uint8 images on the host and returns detections on the host, in each image's own pixels. Nothing is
downloaded unless --weights names a published checkpoint. The exit status is 1 if the two sides' detections differ.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastdet
from fastdet import models
from fastdet.data import list_images, read_image
from fastdet.errors import FastdetError
from harness import options
from harness.checks import Mismatch
from harness.inputs import generated_image
from harness.machine import describe_device
from harness.race import SIDES, Race
from harness.tables import markdown, number
from harness.workload import batches_of, choose_images, untrained

DEFAULT_MODELS = ("afe-ssd300", "rmfe-ssd300", "hr-cascade-rcnn-w40")


def parse_arguments() -> argparse.Namespace:
    parser = options.make_parser(__doc__)
    parser.add_argument("--images", type=Path, metavar="DIR", help="photographs (default: generated pictures)")
    parser.add_argument("--models", nargs="+", metavar="NAME", help=f"default: {', '.join(DEFAULT_MODELS)}")
    parser.add_argument("--weights", nargs="+", default=[], metavar="CHECKPOINT", help="time these trained models")
    parser.add_argument("--batch", type=options.positive_int, default=1, help="images per call (default: 1)")
    parser.add_argument("--seconds", type=options.duration, help="timing budget per model (default: 20; on a GPU, 5)")
    parser.add_argument("--json", action="store_true", help="print a JSON list of rows, and nothing else, on stdout")
    return parser.parse_args()


def contestants(args: argparse.Namespace) -> Iterator[tuple[models.Detector, str | None]]:
    """Each model, and the checkpoint it came from. Models that have none are built only when their turn comes."""
    names = options.pick_names(args.models, models.NAMES, "--models") if args.models else []
    trained = [(fastdet.load(source), source) for source in args.weights]
    for model, source in trained:
        if names and model.name not in names:
            raise FastdetError(f"{source} holds a {model.name}, which --models does not list")
    yield from trained
    for name in names or ([] if trained else DEFAULT_MODELS):
        if all(model.name != name for model, _ in trained):
            yield untrained(name), None


def image_stream(model: models.Detector, paths: Sequence[Path] | None) -> Iterator[Tensor]:
    torch.manual_seed(0)
    if paths is None:
        return (generated_image() for _ in itertools.count())
    return (read_image(path, model.config.pixel_range) for path in paths)


def table(rows: Sequence[dict[str, Any]]) -> str:
    keys = ("fps", "median_ms", "p95_ms", "network_ms", "postprocess_ms", "peak_mib")
    header = ["Model", "", "FPS", "Median ms", "p95 ms", "Network ms", "Post-processing ms", "Peak MiB", "Speed-up"]
    lines = []
    for row in rows:
        ours, theirs = ([number(row[prefix + key]) for key in keys] for prefix in SIDES)
        lines += [[row["model"], "fastdet", *ours, f"{row['speedup']:.2f}×"], ["", "baseline", *theirs, ""]]
    notes = [
        f"- {row['model']}, {row['weights'] or 'untrained'}: {row['candidates']:,} candidates and "
        f"{row['detections']} detections an image; agreement {row['agreement']:.0%}; "
        f"images: {row['images']}; timed calls: {row['calls']}. "
        f"fastdet ran {row['form']}, and the baseline {row['baseline_layout']}"
        + "".join(f"\n  - tried {trial}" for trial in row["trials"])
        for row in rows
    ]
    heading = "Device: {device}; {dtype}; batch {batch}".format(**rows[0])
    return "\n\n".join([heading, markdown(header, lines), "\n".join(notes)])


@torch.no_grad()
def main() -> int:
    args = parse_arguments()
    device, dtype = options.set_up(args)
    paths = list_images([args.images]) if args.images else None
    seconds = (5 if device.type == "cuda" else 20) if args.seconds is None else args.seconds
    rows, mismatches = [], 0
    for model, weights in contestants(args):
        start = time.perf_counter()
        options.note(f"{model.name}: checking and timing")
        images = choose_images(model.to(device), image_stream(model, paths), seconds / 4, calibrate=weights is None)
        batches = list(batches_of(model, images, args.batch))
        try:
            figures = Race(model, dtype, batches[0]).run(batches, seconds)
        except Mismatch as error:
            options.note(f"error: {model.name} was not timed, as it and its baseline disagree: {error}")
            mismatches += 1
            continue
        options.note(f"{model.name}: {figures['speedup']:.2f}× its baseline ({time.perf_counter() - start:.0f} s)")
        setting = {"device": describe_device(device), "dtype": str(dtype).removeprefix("torch."), "batch": args.batch}
        rows.append({"model": model.name, "weights": weights, **setting, "images": len(images), **figures})
    if args.json or rows:
        print(json.dumps(rows, indent=1) if args.json else table(rows))
    return int(mismatches > 0)


if __name__ == "__main__":
    options.run_script(main)
