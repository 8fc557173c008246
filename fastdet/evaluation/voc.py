"""Average precision as the PASCAL VOC devkit defines it."""

from typing import NamedTuple

import numpy as np

from fastdet.evaluation.overlaps import areas, candidate_pairs, intersections
from fastdet.evaluation.pairs import Found, Truth

_INCLUSIVE = np.array([0, 0, 1, 1])  # the devkit's corners are pixel indices, so a box from 3 to 5 is 3 wide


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
    matches, in_region = _best_matches(truth, found, threshold)
    matches = matches[np.where(matches < 0, ~in_region, ~ignored[matches])]
    first = np.zeros(len(matches), bool)
    first[np.unique(matches, return_index=True)[1]] = True  # later detections of the same object are false alarms
    hit = first & (matches >= 0)
    hits = np.cumsum(hit)
    precision = hits / np.arange(1, len(hits) + 1)
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    # In integers, since a recall of 3/10 is below the float 0.1 × 3.
    eleven_point = envelope[np.searchsorted(10 * hits, np.arange(11) * objects)].mean()
    return Curve(precision, hits / objects, float(eleven_point), float(envelope[:-1][hit].sum() / objects))


def _best_matches(truth: Truth, found: Found, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The object that each detection overlaps most, or -1 if that overlap is below the threshold.

    And whether so much of the detection lies inside a region in which nothing was annotated.
    """
    matches, in_region = np.full(len(found.image), -1), np.zeros(len(found.image), bool)
    for detections, objects in candidate_pairs(truth, found, threshold):
        ours, theirs = found.boxes[detections] + _INCLUSIVE, truth.boxes[objects] + _INCLUSIVE
        shared = intersections(ours, theirs)
        iou = shared / (areas(ours) + areas(theirs) - shared)
        near = np.flatnonzero(iou >= threshold)
        near = near[np.lexsort([objects[near], -iou[near]])]
        matched, best = np.unique(detections[near], return_index=True)
        matches[matched] = objects[near[best]]
        detections, regions = detections[truth.region[objects]], objects[truth.region[objects]]
        shared = intersections(found.boxes[detections], truth.boxes[regions])
        in_region[detections[(shared > 0) & (shared >= threshold * areas(found.boxes[detections]))]] = True
    return matches, in_region
