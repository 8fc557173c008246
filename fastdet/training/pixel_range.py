"""Fits one range to a training set's deep images, so that a value has the same brightness in all of them."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from fastdet.data import Dataset, Record
from fastdet.data.images import is_deep, open_pages, values_of
from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange, measurements

_MEASURED_IMAGES, _MEASURED_BOXES = 200, 50
_IMAGE_VALUES, _BOX_VALUES = 10_000, 100  # taken from each
_SATURATED = 0.005  # the share of values at each end that may lie outside the range


def fit_pixel_range(dataset: Dataset) -> dict[str, PixelRange]:
    """The model option `pixel_range`, or nothing for a set of 8-bit images.

    The range holds nearly all of the scenes' values and nearly all of the objects'. So a small glint that nobody
    labelled saturates and costs no contrast, while small hot objects keep their differences.
    """
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        deep = [record for record in dataset.records if _is_deep(record)]
        samples = list(pool.map(_sample, deep[:: len(deep) // _MEASURED_IMAGES + 1]))
    scenes, objects = ([values for pair in samples for values in pair[side]] for side in (0, 1))
    pooled = [values for parts in (scenes, objects) if parts and (values := np.concatenate(parts)).size]
    for share in (_SATURATED, 0) if pooled else ():
        ends = np.array([np.quantile(values.astype(float), [share, 1 - share]) for values in pooled])
        if ends.min() < ends.max():
            return {"pixel_range": (float(ends.min()), float(ends.max()))}
    return {}


def _is_deep(record: Record) -> bool:
    with suppress(FastdetError):  # the check of the data names every bad image
        return not record.fetch and record.image.suffix.lower() not in (".jpg", ".jpeg") and is_deep(record.image)
    return False


def _sample(record: Record) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Some of the image's values, and some of each object's."""
    with suppress(FastdetError), open_pages(record.image) as pages:
        if (values := values_of(next(pages), record.image)).dtype != np.uint8:
            boxes = record.boxes[:: len(record.boxes) // _MEASURED_BOXES + 1].clip(0).round().astype(int)
            objects = [_thinned(values[y1:y2, x1:x2], _BOX_VALUES) for x1, y1, x2, y2 in boxes]
            return [_thinned(values, _IMAGE_VALUES)], objects
    return [], []


def _thinned(values: np.ndarray, count: int) -> np.ndarray:
    step = max(1, math.isqrt(values.size // count))
    return measurements(values[::step, ::step])
