"""Tiled detection on mosaics of a data set's images: its accuracy, its speed beside SAHI's, and its memory.

SAHI runs the same optimised model on the same tiles and on the whole image. Its time is that of its faster batch size
with plain NMS, and its accuracy that of whichever of its merges scores best on these very mosaics.
The exit status is 1 if a target is missed.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastdet
from fastdet.data import Dataset, open_evaluation_set
from fastdet.errors import FastdetError
from fastdet.evaluation import Evaluation, evaluate
from fastdet.models import OptimizedDetector
from harness import options
from harness.machine import describe_device, installed
from harness.memory import MIB, graph_bytes, track
from harness.tables import markdown, number
from harness.timing import wall_clock
from mosaics import mosaics

Found = dict[str, Tensor]

KEPT_AP50, MEMORY_GROWTH = 0.9, 1.05
SAHI_BATCHES = (1, 8)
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

        def convert_original_predictions(self, shift_amount: Any, full_shape: Any) -> None:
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


def race(
    tiled: OptimizedDetector, plain: OptimizedDetector, scenes: Dataset
) -> tuple[dict[str, float], list[Found], list[Found]]:
    """Each side's median seconds for a mosaic, our detections, and the network's own in SAHI's tiles, in its order."""
    clock, seconds, results = wall_clock(tiled.device), {}, {}

    def recording(name: str, predict: Callable[..., list[Found]]) -> Callable[..., list[Found]]:
        def call(images: list[Tensor]) -> list[Found]:
            results.setdefault(name, []).extend(found := predict(images))
            return found

        return call

    def contenders(image: Tensor) -> Iterator[tuple[str, Callable[[], Any]]]:
        array = image.permute(1, 2, 0).contiguous()
        yield "fastdet", lambda: recording("fastdet", tiled.predict)([array.permute(2, 0, 1)])
        for size in SAHI_BATCHES:
            name, settings = f"SAHI, batch {size}", merge_settings(*SAHI_MERGES[0])
            yield (
                name,
                functools.partial(
                    with_sahi, recording(name, plain.predict), tiled.config, array.numpy(), batch_size=size, **settings
                ),
            )

    # A GPU captures a graph for each size of batch. On a CPU, a corner is enough to finish the imports.
    side = None if tiled.device.type == "cuda" else tiled.config.tile + 1
    for _, call in contenders(scenes[0][0][:, :side, :side]):
        call()
    results.clear()
    for index in range(len(scenes)):
        for name, call in list(contenders(scenes[index][0]))[:: (-1) ** index]:
            seconds.setdefault(name, []).append(clock(call))
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return medians, results["fastdet"], results[f"SAHI, batch {SAHI_BATCHES[0]}"]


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
    return max(scores.items(), key=lambda item: item[1].ap50)


def peaks(model: OptimizedDetector, mosaic: Tensor) -> dict[str, int]:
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


def main() -> int:
    args = parse_arguments()
    device, dtype = options.set_up(args)
    if not installed("sahi"):
        raise FastdetError("this benchmark needs SAHI: pip install sahi")
    model = fastdet.load(args.weights, device)
    plain, tiled = (model.with_options(tile=tile).optimize(dtype) for tile in (0, args.tile))
    images = open_evaluation_set(args.data, args.split)
    records = [{"image": image, **target} for image, target in mosaics(images, args.across)]
    scenes, names = Dataset.from_records(records, images.class_names), model.class_names
    height, width = scenes.records[0].size
    print(f"{model.name} on {describe_device(device)}: {len(scenes)} mosaics of {width}×{height}, tile={args.tile}\n")

    alone = evaluate(images, plain)
    seconds, found, recorded = race(tiled, plain, scenes)
    ours, our_time = evaluate(scenes, found, class_names=names), seconds.pop("fastdet")
    merge, theirs = best_of_sahi(recorded, tiled.config, scenes, names)
    batch, their_time = min(seconds.items(), key=lambda item: item[1])
    rows = [
        (f"The {len(images)} images, one by one", alone, None),
        ("Mosaics without tiles", evaluate(scenes, plain), None),
        ("fastdet", ours, our_time),
        (f"{batch}; {merge}", theirs, their_time),
    ]
    cells = [[name, f"{score.ap50:.3f}", f"{score.ap:.3f}", number(time)] for name, score, time in rows]
    print(markdown(["", "AP50", "AP", "Seconds a mosaic"], cells), end="\n\n", flush=True)

    memory = peaks(tiled, scenes[0][0])
    print(markdown(["Image", *memory], [["Peak MiB", *(f"{peak / MIB:.1f}" for peak in memory.values())]]), end="\n\n")

    targets = {
        f"Keeps {KEPT_AP50:.0%} of AP50": ours.ap50 >= KEPT_AP50 * alone.ap50,
        "No less accurate than SAHI": ours.ap50 >= theirs.ap50,
        f"Faster than SAHI ({their_time / our_time:.2f}×)": our_time < their_time,
        "Memory does not grow": max(memory.values()) <= MEMORY_GROWTH * min(memory.values()),
    }
    print("\n".join(f"{name}: {'met' if met else 'MISSED'}" for name, met in targets.items()))
    return int(not all(targets.values()))


if __name__ == "__main__":
    options.run_script(main)
