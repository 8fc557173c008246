"""Tiled detection on mosaics of a data set's images: its accuracy, its speed beside SAHI's, and its memory.

SAHI runs the same optimised model on the same tiles and on the whole image. Its time is that of its faster batch size
with plain NMS, and its accuracy that of whichever of its merges scores best on these very mosaics.
The exit status is 1 if a target is missed.
"""

import argparse
import functools
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastdet
from fastdet.data import Dataset, open_evaluation_set
from fastdet.errors import FastdetError
from fastdet.evaluation import Evaluation, evaluate
from fastdet.models import Detections, OptimizedDetector
from harness import options
from harness.machine import describe_device, installed
from harness.memory import MIB, graph_bytes, track
from harness.tables import markdown, number
from harness.timing import wall_clock
from mosaics import mosaics

Found = dict[str, Tensor]

KEPT_AP50, MEMORY_GROWTH = 0.9, 1.05
SAHI_BATCHES = {"SAHI, batch 1": 1, "SAHI, batch 8": 8}
SAHI_MERGES = [
    *[("NMS", "IOU", threshold) for threshold in (0.3, 0.4, 0.5)],
    *[(kind, "IOS", threshold) for kind in ("NMS", "GREEDYNMM") for threshold in (0.5, 0.7, 0.9)],
    ("GREEDYNMM", "IOU", 0.5),
]


def parse_arguments() -> argparse.Namespace:
    parser = options.make_parser(__doc__)
    parser.add_argument("--weights", required=True, metavar="CHECKPOINT", help="a model trained on the data set")
    parser.add_argument("--data", required=True, help="the data set of small images")
    parser.add_argument("--split", help="default: as for `fastdet eval`")
    parser.add_argument("--tile", type=options.positive_int, default=560, help="default: 560")
    parser.add_argument("--across", type=options.positive_int, default=5, help="images along a side (default: 5)")
    return parser.parse_args()


def with_sahi(predict: Callable[..., list[Found]], config: Any, image: np.ndarray, **settings: Any) -> Found:
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):
        def perform_inference(self, image: np.ndarray) -> None:
            self.perform_batch_inference([image])

        def perform_batch_inference(self, images: list[np.ndarray]) -> None:
            self.found = predict([torch.from_numpy(image).permute(2, 0, 1) for image in images])

        def convert_original_predictions(self, shift_amount: Any = None, full_shape: Any = None) -> None:
            places = zip(
                np.reshape(shift_amount, (-1, 2)).tolist(), np.reshape(full_shape, (-1, 2)).tolist(), strict=True
            )
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(box, label, str(label), None, score, *place)
                    for box, score, label in zip(*(column.tolist() for column in found.values()), strict=True)
                    if box[0] < box[2] and box[1] < box[3]
                ]
                for found, place in zip(self.found, places, strict=True)
            ]

    model = Model(device="cpu", confidence_threshold=config.score_threshold, load_at_init=False)
    tiles = config.tile, config.tile, config.tile_overlap, config.tile_overlap
    result = get_sliced_prediction(image, model, *tiles, force_postprocess_type=True, verbose=0, **settings)
    objects = result.object_prediction_list
    return {
        "boxes": torch.tensor([x.bbox.to_xyxy() for x in objects], dtype=torch.float32).view(-1, 4),
        "scores": torch.tensor([x.score.value for x in objects]),
        "labels": torch.tensor([x.category.id for x in objects], dtype=torch.int64),
    }


def merge_settings(kind: str, metric: str, threshold: float) -> dict[str, Any]:
    return {"postprocess_type": kind, "postprocess_match_metric": metric, "postprocess_match_threshold": threshold}


class Timed(OptimizedDetector):
    """Adds up the time in the network, and keeps what `predict` returned."""

    seconds = 0.0
    kept: tuple[Found, ...] = ()

    def __call__(self, *inputs: Any) -> Detections:
        start = time.perf_counter()
        found = super().__call__(*inputs)
        self.seconds += time.perf_counter() - start
        return found

    def predict(self, *arguments: Any) -> list[Found]:
        found = super().predict(*arguments)
        self.kept += tuple(found)
        return found


class Laps(NamedTuple):
    seconds: list[float]  # for each mosaic
    outside: list[float]  # the part of that outside the network
    found: list[Found]  # all that `predict` returned


def race(tiled: Timed, plain: Timed, scenes: Dataset) -> dict[str, Laps]:
    def run(name: str, pixels: Tensor) -> None:
        if name in SAHI_BATCHES:
            settings = merge_settings(*SAHI_MERGES[0])
            with_sahi(plain.predict, tiled.config, pixels.numpy(), batch_size=SAHI_BATCHES[name], **settings)
        else:
            tiled.predict(pixels.permute(2, 0, 1))

    clock, laps = wall_clock(tiled.device), {name: Laps([], [], []) for name in ("fastdet", *SAHI_BATCHES)}
    images = [scenes[index][0].permute(1, 2, 0).contiguous() for index in range(len(scenes))]
    # A GPU captures a graph for each size of batch. On a CPU, a corner is enough to finish the imports.
    side = None if tiled.device.type == "cuda" else tiled.config.tile + 1
    for name in laps:
        run(name, images[0][:side, :side])
    for index, pixels in enumerate(images):
        for name in list(laps)[:: (-1) ** index]:
            model = plain if name in SAHI_BATCHES else tiled
            model.seconds, model.kept = 0.0, ()
            laps[name].seconds.append(seconds := clock(functools.partial(run, name, pixels)))
            laps[name].outside.append(seconds - model.seconds)
            laps[name].found.extend(model.kept)
    return laps


def ap50(scores: Evaluation) -> float:
    assert scores.ap50 is not None
    return scores.ap50


def best_of_sahi(recorded: list[Found], config: Any, scenes: Dataset, names: list[str]) -> tuple[str, Evaluation]:
    """Replays the network's detections through each of SAHI's merges."""
    blank, scores = np.zeros((*scenes.records[0].size, 3), np.uint8), {}
    for merge in SAHI_MERGES:
        rest = iter(recorded)
        found = [
            with_sahi(lambda tiles, rest=rest: [next(rest) for _ in tiles], config, blank, **merge_settings(*merge))
            for _ in scenes.records
        ]
        scores["{} by {} at {}".format(*merge)] = evaluate(scenes, found, class_names=names)
    return max(scores.items(), key=lambda item: ap50(item[1]))


def peaks(model: Timed, mosaic: Tensor) -> dict[str, int]:
    """The device's memory for a quarter of the mosaic, for all of it, and for four of it."""
    _, height, width = mosaic.shape
    images = mosaic[:, : height // 2, : width // 2], mosaic, mosaic.repeat(1, 2, 2)
    if model.device.type == "cuda":
        model.predict(images)
    return {
        f"{image.shape[2]}×{image.shape[1]}": track(functools.partial(model.predict, image), model.device)[1].peak_bytes
        + graph_bytes(model.device)
        for image in images
    }


def row(name: str, scores: Evaluation, laps: Laps | None, device: torch.device) -> list[str]:
    """A GPU's network runs on after its call returns, so its time cannot be told from the rest."""
    seconds = median(laps.seconds) if laps else None
    outside = median(laps.outside) if laps and device.type == "cpu" else None
    return [name, f"{scores.ap50:.3f}", f"{scores.ap:.3f}", number(seconds), number(outside)]


def main() -> int:
    args = parse_arguments()
    device, dtype = options.set_up(args)
    if not installed("sahi"):
        raise FastdetError("this benchmark needs SAHI: pip install sahi")
    model = fastdet.load(args.weights, device)
    plain, tiled = (Timed(model.with_options(tile=tile), dtype) for tile in (0, args.tile))
    images = open_evaluation_set(args.data, args.split)
    records = [{"image": image, **target} for image, target in mosaics(images, args.across)]
    scenes, names = Dataset.from_records(records, images.class_names), model.class_names
    height, width = scenes.records[0].size
    print(f"{model.name} on {describe_device(device)}: {len(scenes)} mosaics of {width}×{height}, tile={args.tile}\n")

    alone = evaluate(images, plain)
    laps = race(tiled, plain, scenes)
    rival = min(SAHI_BATCHES, key=lambda name: median(laps[name].seconds))
    ours = evaluate(scenes, laps["fastdet"].found, class_names=names)
    merge, theirs = best_of_sahi(laps["SAHI, batch 1"].found, tiled.config, scenes, names)
    our_time, their_time = (median(laps[name].seconds) for name in ("fastdet", rival))
    rows = [
        row(f"The {len(images)} images, one by one", alone, None, device),
        row("Mosaics without tiles", evaluate(scenes, plain), None, device),
        row("fastdet", ours, laps["fastdet"], device),
        row(f"{rival}; {merge}", theirs, laps[rival], device),
    ]
    print(markdown(["", "AP50", "AP", "Seconds a mosaic", "Outside the network"], rows), end="\n\n", flush=True)

    memory = peaks(tiled, scenes[0][0])
    print(markdown(["Image", *memory], [["Peak MiB", *(f"{peak / MIB:.1f}" for peak in memory.values())]]), end="\n\n")

    targets = {
        f"Keeps {KEPT_AP50:.0%} of AP50": ap50(ours) >= KEPT_AP50 * ap50(alone),
        "No less accurate than SAHI": ap50(ours) >= ap50(theirs),
        f"Faster than SAHI ({their_time / our_time:.2f}×)": our_time < their_time,
        "Memory does not grow": max(memory.values()) <= MEMORY_GROWTH * min(memory.values()),
    }
    print("\n".join(f"{name}: {'met' if met else 'MISSED'}" for name, met in targets.items()))
    return int(not all(targets.values()))


if __name__ == "__main__":
    options.run_script(main)
