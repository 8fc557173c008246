"""COCO's average precision, computed by faster-coco-eval, which gives pycocotools' figures from a loop in C++."""

import math
from typing import Any

import numpy as np

from fastdet.errors import FastdetError
from fastdet.evaluation.pairs import Found, Truth

COCO_CAP = 100

_OUT_OF_EVERY_RANGE = -1.0  # an object of this area is ignored, which is what "difficult" asks for


def detection_cap(objects: int) -> int:
    """How many detections an image of so many objects needs: COCO's 100, or half as many again, in whole hundreds."""
    return COCO_CAP if objects <= COCO_CAP else COCO_CAP * math.ceil(1.5 * objects / COCO_CAP)


def coco_aps(truth: Truth, found: Found, by_size: bool, cap: int) -> dict[str, float]:
    """One class's `ap`, `ap50`, `ap75` and, with `by_size`, those of the object sizes that it has.

    The evaluator keeps a slot for every pair of image and class. Giving it one class at a time, with only the images
    where that class occurs, keeps time and memory in proportion to the boxes.
    """
    try:
        from faster_coco_eval import COCOeval_faster
    except ImportError as error:
        raise FastdetError("COCO's metrics need faster-coco-eval: pip install faster-coco-eval") from error
    images = np.union1d(truth.image, found.image).tolist()
    areas = np.where(truth.difficult, _OUT_OF_EVERY_RANGE, truth.area)
    found_areas = (found.boxes[:, 2:] - found.boxes[:, :2]).clip(0).prod(1)
    evaluator = COCOeval_faster(
        _index(images, truth.image, truth.boxes, area=areas, iscrowd=truth.iscrowd),
        _index(images, found.image, found.boxes, area=found_areas, score=found.scores),
        "bbox",
        print_function=lambda *_: None,
    )
    sizes = len(evaluator.params.areaRng) if by_size else 1
    evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:sizes], [cap]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, 0, :, 0].mean(1)  # [IoU from 0.5 to 0.95, size]; -1 without objects
    aps = {"ap": precision[:, 0].mean(), "ap50": precision[0, 0], "ap75": precision[5, 0]}
    aps |= {f"ap_{evaluator.params.areaRngLbl[size]}": precision[:, size].mean() for size in range(1, sizes)}
    return {name: float(value) for name, value in aps.items() if value >= 0}


def _index(images: list[int], image: np.ndarray, boxes: np.ndarray, **columns: np.ndarray) -> Any:
    from faster_coco_eval import COCO

    columns |= {
        "id": np.arange(1, len(image) + 1),  # a match with id 0 counts as no match
        "image_id": image,
        "category_id": np.ones(len(image), int),
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    index = COCO()
    index.dataset = {
        "images": [{"id": number} for number in images],
        "categories": [{"id": 1}],
        "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
    }
    index.createIndex()
    return index
