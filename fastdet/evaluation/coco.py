"""COCO's average precision. The figures are pycocotools', from memory in proportion to the boxes."""

import math

import numpy as np

from fastdet.evaluation.overlaps import areas, candidate_pairs, intersections
from fastdet.evaluation.pairs import Found, Truth

COCO_CAP = 100

_THRESHOLDS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_AREAS = {"ap": (0, 1e10), "ap_small": (0, 32**2), "ap_medium": (32**2, 96**2), "ap_large": (96**2, 1e10)}
_NOBODY = np.iinfo(np.int64).max


def detection_cap(objects: int) -> int:
    """How many detections an image of so many objects needs: COCO's 100, or half as many again, in whole hundreds."""
    return COCO_CAP if objects <= COCO_CAP else COCO_CAP * math.ceil(1.5 * objects / COCO_CAP)


def coco_aps(truth: Truth, found: Found, by_size: bool, cap: int) -> dict[str, float]:
    """One class's `ap`, `ap50`, `ap75` and, with `by_size`, those of the object sizes that it has."""
    found = _capped(found, cap)
    matchings = {name: _Matching(truth, found, *span) for name, span in _AREAS.items() if by_size or name == "ap"}
    matchings = {name: matching for name, matching in matchings.items() if not matching.ignored.all()}
    for detections, objects in candidate_pairs(truth, found, _THRESHOLDS[0]):
        ours, theirs = found.boxes[detections], truth.boxes[objects]
        shared = intersections(ours, theirs)
        union = np.where(truth.iscrowd[objects], areas(ours), areas(ours) + areas(theirs) - shared)
        iou = np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
        near = iou >= _THRESHOLDS[0]
        for matching in matchings.values():
            matching.add(detections[near], objects[near], iou[near])
    precisions = {name: matching.average_precisions() for name, matching in matchings.items()}
    aps = {name: float(each.mean()) for name, each in precisions.items()}
    return aps | {name: float(precisions["ap"][row]) for name, row in (("ap50", 0), ("ap75", 5)) if "ap" in aps}


def _capped(found: Found, cap: int) -> Found:
    """The first `cap` detections of each image."""
    order = np.argsort(found.image, kind="stable")
    places = np.arange(len(order)) - np.searchsorted(found.image[order], found.image[order])
    kept = np.sort(order[places < cap])
    return Found(*(column[kept] for column in found))


class _Matching:
    """Which detections are right and which count, at each threshold, for the objects within a range of areas."""

    def __init__(self, truth: Truth, found: Found, least: float, most: float) -> None:
        self.ignored = truth.difficult | truth.iscrowd | (truth.area < least) | (truth.area > most)
        self._iscrowd, sizes = truth.iscrowd, areas(found.boxes)
        self._holders = np.full(len(_THRESHOLDS) * len(truth.area), _NOBODY)  # by threshold and object
        self._counted = np.tile((least <= sizes) & (sizes <= most), (len(_THRESHOLDS), 1))
        self._right = np.zeros_like(self._counted)

    def add(self, detections: np.ndarray, objects: np.ndarray, iou: np.ndarray) -> None:
        """Matches detections that rank below all earlier ones.

        In COCO each detection in turn takes its best free object. Deferred acceptance ends in the same matches, and
        treats all detections and thresholds at once: each claims its best object, which keeps the claimant of the
        highest rank, and the others go on to their next best. A crowd keeps every claimant.
        """
        order = np.lexsort([-objects, -iou, self.ignored[objects], detections])
        levels, pairs = np.nonzero(iou[order] >= _THRESHOLDS[:, None])
        detections, objects = detections[order[pairs]], objects[order[pairs]]
        slots = levels * len(self.ignored) + objects
        starts = np.diff(levels * self._counted.shape[1] + detections, prepend=-1, append=-1) != 0
        matches, claims = np.full(len(slots), False), np.flatnonzero(starts[:-1])
        while len(claims):
            matches[claims[self._iscrowd[objects[claims]]]] = True
            claims = claims[~self._iscrowd[objects[claims]]]
            before = self._holders[slots[claims]]
            np.minimum.at(self._holders, slots[claims], claims)
            won = self._holders[slots[claims]] == claims
            ousted = before[won & (before != _NOBODY)]
            matches[claims[won]], matches[ousted] = True, False
            claims = np.concatenate([claims[~won], ousted]) + 1
            claims = claims[~starts[claims]]
        self._holders[slots[matches]] = -1  # outranks every later claim
        cells = levels[matches], detections[matches]
        self._counted[cells] = self._right[cells] = ~self.ignored[objects[matches]]

    def average_precisions(self) -> np.ndarray:
        """One for each threshold."""
        aps, objects = [], (~self.ignored).sum()
        for right, counted in zip(self._right, self._counted, strict=True):
            ranks = np.flatnonzero(right[counted]) + 1
            hits = np.arange(1, len(ranks) + 1)
            envelope = np.append(np.maximum.accumulate((hits / ranks)[::-1])[::-1], 0)
            aps.append(envelope[np.searchsorted(hits / objects, _RECALLS)].mean())
        return np.array(aps)
