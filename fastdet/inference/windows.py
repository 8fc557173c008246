"""Where the tiles of an image lie, and the coarser views that show what is too large for them."""

import math
from typing import NamedTuple

from torch import Tensor

_LEVEL_STEP = 8  # an object of a tile's size is then at least 37 pixels in the next level's 300


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def of(self, image: Tensor) -> Tensor:
        return image[:, self.top : self.bottom, self.left : self.right]


def level_sides(height: int, width: int, tile: int) -> list[int]:
    """The windows' side at each level, in equal ratios from a tile to the whole image."""
    ratio = max(height, width) / tile
    if ratio <= 1:
        return [tile]
    steps = math.ceil(math.log2(ratio) / math.log2(_LEVEL_STEP))
    return [round(tile * ratio ** (step / steps)) for step in range(steps + 1)]


def grid(height: int, width: int, side: int, overlap: float) -> list[Window]:
    """The fewest windows of one size that cover the image and share at least `overlap` of `side`, row by row."""
    rows, columns = _spans(height, side, overlap), _spans(width, side, overlap)
    return [Window(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def _spans(length: int, side: int, overlap: float) -> list[tuple[int, int]]:
    """At even steps, but for the last, which is moved back to end with the image."""
    last = max(0, length - side)
    return [(start, min(start + side, length)) for start in (*range(0, last, side - int(side * overlap)), last)]
