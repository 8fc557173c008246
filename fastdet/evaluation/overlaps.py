"""Which detections may overlap which objects, in batches of bounded size, so that a dense scene needs no matrix."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fastdet.evaluation.pairs import Found, Truth

_PAIRS = 1 << 17  # the most pairs in a batch, unless one detection has more


def candidate_pairs(truth: Truth, found: Found, least_iou: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices of detections and of objects, among which is every pair with that IoU and every pair with a crowd.

    The detections come in order, and each is in one batch. At an IoU of a half or more an object's centre lies inside
    the detection, so a detection's candidates are one span of the objects, sorted by image and by their centres' x.
    """
    centres = np.where(truth.iscrowd, np.inf, (truth.boxes[:, 0] + truth.boxes[:, 2]) / 2)
    order = np.lexsort([centres, truth.image])
    keys, (left, right) = _keys(truth.image, centres)[order], found.boxes[:, ::2].T
    reach = 2 + (abs(right - left) + 1) * max(0, 0.5 / least_iou - 1)  # the spare pixels serve VOC's inclusive boxes
    starts = np.stack([keys.searchsorted(_keys(found.image, x), "left") for x in (left - reach, np.inf)], 1)
    stops = np.stack([keys.searchsorted(_keys(found.image, x), "right") for x in (right + reach, np.inf)], 1)
    counts = (stops - starts).clip(0)  # [detection, objects or crowds]
    totals = counts.sum(1)
    cuts = np.flatnonzero(np.diff(totals.cumsum() // _PAIRS)) + 1
    for first, last in pairwise([0, *cuts, len(totals)]):
        lengths = counts[first:last].ravel()
        places = np.repeat(starts[first:last].ravel() - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
        if len(places):
            yield np.repeat(np.arange(first, last), totals[first:last]), order[places]


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The areas that pairs of boxes, each `[N, 4]`, have in common."""
    return areas(np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])]))


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]).clip(0) * (boxes[:, 3] - boxes[:, 1]).clip(0)


def _keys(image: np.ndarray, x: np.ndarray | float) -> np.ndarray:
    """NumPy orders complex numbers by their real parts, and then by their imaginary ones."""
    keys = image.astype(complex)
    keys.imag = x
    return keys
