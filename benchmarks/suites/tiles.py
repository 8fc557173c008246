"""Tiled detection on mosaics of a data set's images: its accuracy, its speed beside SAHI's, and its memory.

SAHI runs the same optimised model on the same tiles and on the whole image. Its time is that of its faster batch size
with plain NMS, and its accuracy that of whichever of its merges scores best on these very mosaics.
"""

import argparse
import functools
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
from fastdet.models import OptimizedDetector
from harness import options
from harness.case import Case, Measured, Setting, Suite
from harness.checks import Found
from harness.machine import installed
from harness.memory import MIB, graph_bytes, track
from harness.results import OURS, Entry
from harness.targets import Bound, Target
from harness.timing import wall_seconds
from mosaics import mosaics

SAHI_BATCHES = {"SAHI, batch 1": 1, "SAHI, batch 8": 8}
SAHI_MERGES = [
    *[("NMS", "IOU", threshold) for threshold in (0.3, 0.4, 0.5)],
    *[(kind, "IOS", threshold) for kind in ("NMS", "GREEDYNMM") for threshold in (0.5, 0.7, 0.9)],
    ("GREEDYNMM", "IOU", 0.5),
]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, metavar="CHECKPOINT", help="a model trained on the data set")
    parser.add_argument("--data", required=True, help="the data set of small images")
    parser.add_argument("--split", help="default: as for `fastdet eval`")
    parser.add_argument("--tile", type=options.positive_int, default=560, help="default: 560")
    parser.add_argument("--across", type=options.positive_int, default=5, help="images along a side (default: 5)")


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


class Recording(OptimizedDetector):
    """Keeps what `predict` returned."""

    kept: tuple[Found, ...] = ()

    def predict(self, *arguments: Any) -> list[Found]:
        found = super().predict(*arguments)
        self.kept += tuple(found)
        return found


class Laps(NamedTuple):
    seconds: list[float]  # for each mosaic
    found: list[Found]  # all that `predict` returned


def race(tiled: Recording, plain: Recording, scenes: Dataset) -> dict[str, Laps]:
    def run(name: str, pixels: Tensor) -> None:
        if name in SAHI_BATCHES:
            settings = merge_settings(*SAHI_MERGES[0])
            with_sahi(plain.predict, tiled.config, pixels.numpy(), batch_size=SAHI_BATCHES[name], **settings)
        else:
            tiled.predict(pixels.permute(2, 0, 1))

    laps = {name: Laps([], []) for name in ("fastdet", *SAHI_BATCHES)}
    images = [scenes[index][0].permute(1, 2, 0).contiguous() for index in range(len(scenes))]
    # A GPU captures a graph for each size of batch. On a CPU, a corner is enough to finish the imports.
    side = None if tiled.device.type == "cuda" else tiled.config.tile + 1
    for name in laps:
        run(name, images[0][:side, :side])
    for index, pixels in enumerate(images):
        for name in list(laps)[:: (-1) ** index]:
            model = plain if name in SAHI_BATCHES else tiled
            model.kept = ()
            laps[name].seconds.append(wall_seconds(functools.partial(run, name, pixels), tiled.device))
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


def memory(args: argparse.Namespace, setting: Setting) -> Measured:
    """The device's memory for a quarter of a mosaic, for all of it, and for four of it."""
    model = fastdet.load(args.weights, setting.device).with_options(tile=args.tile).optimize(setting.dtype)
    mosaic, _ = next(mosaics(open_evaluation_set(args.data, args.split), args.across))
    images = mosaic[:, : mosaic.shape[1] // 2, : mosaic.shape[2] // 2], mosaic, mosaic.repeat(1, 2, 2)
    if model.device.type == "cuda":
        model.predict(images)
    used = [track(functools.partial(model.predict, image), model.device)[1].peak_bytes for image in images]
    peaks = [(peak + graph_bytes(model.device)) / MIB for peak in used]
    entries = [Entry(OURS, f"{x.shape[2]}×{x.shape[1]}", {"peak_mib": p}) for x, p in zip(images, peaks, strict=True)]
    entries[-1].figures["memory_growth"] = max(peaks) / min(peaks)
    return Measured("", entries)


def figures(scores: Evaluation, laps: Laps | None = None) -> dict[str, float]:
    values = {"ap50": scores.ap50, "ap": scores.ap, "median_ms": median(laps.seconds) * 1e3 if laps else None}
    return {key: float(value) for key, value in values.items() if value is not None}


def against_sahi(args: argparse.Namespace, setting: Setting) -> Measured:
    if not installed("sahi"):
        raise FastdetError("this benchmark needs SAHI: pip install sahi")
    model = fastdet.load(args.weights, setting.device)
    plain, tiled = (Recording(model.with_options(tile=tile), setting.dtype) for tile in (0, args.tile))
    images = open_evaluation_set(args.data, args.split)
    records = [{"image": image, **target} for image, target in mosaics(images, args.across)]
    scenes, names = Dataset.from_records(records, images.class_names), model.class_names
    alone, laps = evaluate(images, plain), race(tiled, plain, scenes)
    fastest_peer = min(SAHI_BATCHES, key=lambda name: median(laps[name].seconds))
    ours = evaluate(scenes, laps["fastdet"].found, class_names=names)
    merge, theirs = best_of_sahi(laps["SAHI, batch 1"].found, tiled.config, scenes, names)
    shares = {"ap50_lead": ap50(ours) - ap50(theirs)} | ({"kept_ap50": ap50(ours) / ap50(alone)} if ap50(alone) else {})
    entries = [
        Entry(OURS, f"on the {len(images)} images, one by one", figures(alone)),
        Entry(OURS, "without tiles", figures(evaluate(scenes, plain))),
        Entry(OURS, f"with tile={args.tile}", figures(ours, laps["fastdet"]) | shares),
        Entry("SAHI", f"at batch {SAHI_BATCHES[fastest_peer]}, {merge}", figures(theirs, laps[fastest_peer])),
    ]
    height, width = scenes.records[0].size
    return Measured(f"{model.name}, {len(scenes)} of {width}×{height}", entries)


def cases(args: argparse.Namespace) -> list[Case]:
    good: list[Target | Bound] = [Bound("kept_ap50", 0.9, True), Bound("ap50_lead", 0, True), Target("SAHI", 1)]
    flat = [Bound("memory_growth", 1.05)]
    return [
        Case("sahi", "Mosaics", functools.partial(against_sahi, args), good, good),
        Case("memory", "Memory beyond the model and the image", functools.partial(memory, args), flat, flat),
    ]


SUITE = Suite(cases, add_options, gpu_dtypes=[torch.float16])
