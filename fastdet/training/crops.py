"""What a model with `tile` trains on: crops at the scale at which it will detect."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from torch import Tensor

from fastdet.data import Dataset
from fastdet.data.dataset import Record, Target
from fastdet.inference.windows import Window, grid, level_sides

_OCCUPIED_PER_EMPTY = 4  # most tiles of an aerial image show nothing, and would take most of the steps
_LEAST_SHOWN = 0.25  # the fraction of a cut box that a crop must show
_LEAST_COARSE_SIDE = 1 / 32  # of a coarse view's. Smaller objects cannot be seen in it, and are the tiles' to find


def crops_of(dataset: Dataset, tile: int) -> Dataset:
    """A set with an item for each tile that has an object, and for some that have none. Without `tile`, the same set.

    An item's record has the objects of its tile. Its pixels are cut at a place that the seed picks.
    """
    if not tile:
        return dataset
    records = [crop for index in range(len(dataset)) for crop in _crops(dataset, index, tile)]
    return replace(dataset, records=records, effect=None)


@dataclass(frozen=True, eq=False)
class _Crop:
    """Cuts a window of `size` anywhere around one of the `anchors`, or without them anywhere at all."""

    dataset: Dataset
    index: int
    size: tuple[int, int]
    anchors: np.ndarray
    least_side: float

    def __call__(self, seed: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        image, target = self.dataset.sample(self.index, seed)
        generator, whole = np.random.default_rng(seed), np.array(image.shape[:0:-1])
        size = np.minimum(self.size[::-1], whole)
        anchor = generator.choice(self.anchors) if len(self.anchors) else np.array([0, 0, *whole])
        ends = anchor[:2], anchor[2:] - size
        corner = generator.uniform(np.minimum(*ends), np.maximum(*ends)).round().clip(0, whole - size).astype(int)
        window = Window(*corner.tolist(), *(corner + size).tolist())
        return window.of(image).clone(), _columns(target, window, self.least_side)


def _crops(dataset: Dataset, index: int, tile: int) -> Iterator[Record]:
    record = dataset.records[index]
    size = record.size
    target = record.target(size)
    boxes = target["boxes"][~target["iscrowd"]].numpy()

    def crop(window: Window, anchors: np.ndarray, least_side: float = 0) -> Record:
        fetch = _Crop(dataset, index, window.size, anchors, least_side)
        return replace(record, stated_size=window.size, fetch=fetch, **_columns(target, window, least_side))  # type: ignore[arg-type]

    tiles = [(window, boxes[_shown(boxes, window)]) for window in grid(*size, tile, overlap=0)]
    occupied = [crop(window, anchors) for window, anchors in tiles if len(anchors)]
    empty = [(window, anchors) for window, anchors in tiles if not len(anchors)]
    yield from occupied
    yield from (crop(*each) for each in empty[: max(1, math.ceil(len(occupied) / _OCCUPIED_PER_EMPTY))])
    for finer, side in pairwise(level_sides(*size, tile)):
        large = boxes[_longer_sides(boxes) > finer]
        for window in grid(*size, side, overlap=0):
            if len(anchors := large[_shown(large, window)]):
                yield crop(window, anchors, side * _LEAST_COARSE_SIDE)


def _columns(target: Target, window: Window, least_side: float) -> dict[str, np.ndarray]:
    """The objects that `window` shows, in its own pixels."""
    boxes = target["boxes"].numpy()
    kept = _shown(boxes, window) & (_longer_sides(boxes) >= least_side)
    own = _clipped(boxes[kept], window) - np.array(window[:2] * 2, float)
    return {**{name: column.numpy()[kept] for name, column in target.items()}, "boxes": own, "area": _areas(own)}


def _shown(boxes: np.ndarray, window: Window) -> np.ndarray:
    return _areas(_clipped(boxes, window)) >= _LEAST_SHOWN * _areas(boxes)


def _clipped(boxes: np.ndarray, window: Window) -> np.ndarray:
    return boxes.clip(window[:2] * 2, window[2:] * 2)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _longer_sides(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).max(1)
