"""Prior (anchor) boxes: their shapes, their grids, and the fitting of their sizes to a data set."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastdet.errors import FastdetError

Sizes = tuple[float, ...]
Shapes = list[list[tuple[float, float]]]  # the (width, height) of each prior of a cell, level by level

_FITTED_BOXES = 2000
_MIN_GROWTH = 1.15  # the least ratio of one level's size to the previous one's
_JITTER = (0.8, 1.0, 1.25)  # stands for the augmentation, and for boxes that the sample lacks


def ssd_shapes(sizes: Sizes, ratios: Sequence[float], priors_per_cell: Sequence[int]) -> Shapes:
    """Per level: a square, a square between this size and the next, then a wide and a tall box for each ratio."""
    levels = []
    for (size, next_size), count in zip(pairwise(sizes), priors_per_cell, strict=True):
        between = math.sqrt(size * next_size)
        shapes = [(size, size), (between, between)]
        for root in map(math.sqrt, ratios):
            shapes += [(size * root, size / root), (size / root, size * root)]
        levels.append(shapes[:count])
    return levels


def anchor_shapes(sizes: Sizes, ratios: Sequence[float]) -> Shapes:
    """Per level: one box of the level's area for each ratio of height to width."""
    return [[(size / math.sqrt(ratio), size * math.sqrt(ratio)) for ratio in ratios] for size in sizes]


def centred_boxes(shapes: Sequence[tuple[float, float]], centre: float = 0.0) -> list[list[float]]:
    """`[x1, y1, x2, y2]` for each `(width, height)` of `shapes`, around the point whose x and y are both `centre`."""
    return [[centre - w / 2, centre - h / 2, centre + w / 2, centre + h / 2] for w, h in shapes]


def tile_boxes(boxes: Tensor, height: int, width: int, stride: float) -> Tensor:
    """Repeats the first cell's boxes over a map.

    Args:
        boxes: `[A, 4]` as `(x1, y1, x2, y2)`.
        height: The map's rows.
        width: The map's columns.
        stride: The pixels from one cell to the next.

    Returns:
        `[height × width × A, 4]`, row by row, in the dtype of `boxes`.
    """
    ys, xs = (torch.arange(count, dtype=boxes.dtype, device=boxes.device) * stride for count in (height, width))
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    return (torch.stack([x, y, x, y], -1)[:, :, None] + boxes).flatten(0, 2)


def fit_sizes(
    sizes: Sizes,
    shapes_of: Callable[[Sizes], Shapes],
    strides: Sequence[float],
    box_sizes: Tensor,
    labels: Tensor | None = None,
) -> Sizes:
    """Moves `sizes` until the priors overlap boxes of the given `(width, height)` as well as they can.

    The climb maximises the mean log IoU with the best prior, a quarter of a stride off centre as an average box is.
    The log makes a few uncovered boxes outweigh many that are covered slightly better.
    """
    boxes, weights = _sample_boxes(box_sizes, labels)

    def quality(candidate: Sizes) -> float:
        return float(_best_iou(shapes_of(candidate), strides, boxes).log() @ weights)

    best = quality(sizes)
    for factor in (1.5, 1.2, 1.06):
        while moves := [(quality(move), move) for move in _moves(sizes, factor)]:
            if max(moves)[0] < best + 1e-3:
                break
            best, sizes = max(moves)
    return tuple(round(size, 2) for size in sizes)


def _sample_boxes(box_sizes: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    """Boxes spread evenly over the set and over its classes, and weights that sum to 1."""
    if box_sizes.ndim != 2 or box_sizes.shape[1] != 2 or (labels is not None and labels.shape != box_sizes.shape[:1]):
        raise FastdetError(f"box_sizes must be [N, 2], with N labels if any; got {list(box_sizes.shape)}")
    boxes = box_sizes.detach().cpu().float()
    usable = (boxes.isfinite() & (boxes > 0)).all(1)
    if not usable.any():
        raise FastdetError("cannot fit priors: there is no box with a positive width and height")
    classes = torch.zeros(len(boxes)) if labels is None else labels.cpu()
    _, index, counts = classes[usable].unique(return_inverse=True, return_counts=True)
    shares = (1 / counts.double() / len(counts))[index].cumsum(0)
    picks = torch.searchsorted(shares, (torch.arange(_FITTED_BOXES).double() + 0.5) / _FITTED_BOXES)
    picks, repeats = picks.unique(return_counts=True)
    jittered = torch.cat([boxes[usable][picks] * scale for scale in _JITTER])
    return jittered, repeats.repeat(len(_JITTER)) / (_FITTED_BOXES * len(_JITTER))


def _best_iou(shapes: Shapes, strides: Sequence[float], boxes: Tensor) -> Tensor:
    priors = torch.tensor([shape for level in shapes for shape in level])
    offsets = torch.tensor([stride / 4 for level, stride in zip(shapes, strides, strict=True) for _ in level])
    shared = torch.ones(())
    for box, prior in zip(boxes.T[:, :, None], priors.T, strict=True):
        shared = shared * torch.minimum(torch.minimum(box, prior), (box + prior) / 2 - offsets).clamp(min=0)
    return (shared / (boxes.prod(1, keepdim=True) + priors.prod(1) - shared)).amax(1).clamp(min=1e-6)


def _moves(sizes: Sizes, factor: float) -> Iterator[Sizes]:
    """Every way to scale one size, or all up to it, that keeps the sizes apart and sensible."""
    for last in range(len(sizes)):
        for first in {0, last}:
            for scale in (factor, 1 / factor):
                move = tuple(size * scale if first <= i <= last else size for i, size in enumerate(sizes))
                gaps = zip(pairwise(move), pairwise(sizes), strict=True)
                if (
                    move[0] >= 2
                    and move[-1] <= 1e5
                    and all(b / a >= min(_MIN_GROWTH, 0.999 * d / c) for (a, b), (c, d) in gaps)
                ):
                    yield move
