"""Running a detector over a data set, and scoring it during a run."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdet.data import Dataset
from fastdet.evaluation import evaluate
from fastdet.inference.batching import predict_each
from fastdet.models import Detector
from fastdet.training import distributed

Found = dict[str, Tensor]


def no_detections(images: int) -> list[Found]:
    return [
        {"boxes": torch.empty(0, 4), "scores": torch.empty(0), "labels": torch.empty(0, dtype=torch.int64)}
    ] * images


def validate(model: Detector, dataset: Dataset, after_image: Callable[[], None]) -> dict[str, float]:
    """Every process detects in its own share of the images, none twice, and all return the same scores."""
    processes = distributed.processes()
    images = map(dataset.image, range(distributed.rank(), len(dataset), processes))
    share = []
    for _, found in predict_each(model.optimize(tune=False).predict, images):
        share.append(found)
        after_image()
    shares = distributed.gather(share)
    detections = [shares[index % processes][index // processes] for index in range(len(dataset))]
    return distributed.on_first(lambda: _scores(dataset, detections))


def _scores(dataset: Dataset, detections: list[Found]) -> dict[str, float]:
    scores = evaluate(dataset, detections).to_dict()
    return {
        "images": len(detections),
        **{name: scores[name] for name in ("ap50", "ap", "voc07_map", "voc12_map", "max_detections")},
    }
