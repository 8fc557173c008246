"""Average precision as the PASCAL VOC devkit defines it."""

from typing import NamedTuple

import numpy as np

from fastdet.evaluation.pairs import Found, Truth

_PAIRS = 1 << 20  # IoUs computed at a time


class Curve(NamedTuple):
    """Precision and recall after each detection, best first, and the two areas under them."""

    precision: np.ndarray
    recall: np.ndarray
    eleven_point: float
    all_point: float


def voc_curve(truth: Truth, found: Found, threshold: float) -> Curve:
    """One class's curve. Difficult boxes and crowds are not misses, and finding one is neither right nor wrong."""
    ignored = truth.difficult | truth.iscrowd
    objects = int((~ignored).sum())
    order = np.argsort(-found.scores, kind="stable")
    matches = _best_matches(truth, found, threshold)[order]
    matches = matches[np.where(matches < 0, ~_in_regions(truth, found, threshold)[order], ~ignored[matches])]
    first = np.zeros(len(matches), bool)
    first[np.unique(matches, return_index=True)[1]] = True  # later detections of the same object are false alarms
    hit = first & (matches >= 0)
    hits = np.cumsum(hit)
    precision = hits / np.arange(1, len(hits) + 1)
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    # In integers, since a recall of 3/10 is below the float 0.1 × 3.
    eleven_point = envelope[np.searchsorted(10 * hits, np.arange(11) * objects)].mean()
    return Curve(precision, hits / objects, float(eleven_point), float(envelope[:-1][hit].sum() / objects))


def _best_matches(truth: Truth, found: Found, threshold: float) -> np.ndarray:
    """The object that each detection overlaps most, or -1 if that overlap is below the threshold."""
    matches = np.full(len(found.image), -1)
    images = np.intersect1d(truth.image, found.image)
    spans = (np.searchsorted(side.image, images, end) for side in (truth, found) for end in ("left", "right"))
    for first, last, start, stop in zip(*spans, strict=True):
        step = max(1, _PAIRS // (last - first))
        for rows in (slice(row, min(row + step, stop)) for row in range(start, stop, step)):
            overlaps = _inclusive_iou(found.boxes[rows], truth.boxes[first:last])
            matches[rows] = np.where(overlaps.max(1) >= threshold, first + overlaps.argmax(1), -1)
    return matches


def _in_regions(truth: Truth, found: Found, threshold: float) -> np.ndarray:
    """The detections of which `threshold` or more lies inside a region in which nothing was annotated."""
    inside = np.zeros(len(found.image), bool)
    for image, region in zip(truth.image[truth.region], truth.boxes[truth.region], strict=True):
        rows = slice(*np.searchsorted(found.image, [image, image + 1]))
        boxes = found.boxes[rows]
        shared = (np.minimum(boxes[:, 2:], region[2:]) - np.maximum(boxes[:, :2], region[:2])).clip(0).prod(1)
        inside[rows] |= (shared > 0) & (shared >= threshold * (boxes[:, 2:] - boxes[:, :2]).prod(1))
    return inside


def _inclusive_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The devkit's corners are pixel indices, so a box from 3 to 5 is 3 wide."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2]) + 1
    shared = sides.clip(0).prod(2)
    area_a, area_b = ((boxes[:, 2:] - boxes[:, :2] + 1).clip(0).prod(1) for boxes in (a, b))
    return shared / (area_a[:, None] + area_b - shared)
