"""Draws an `Augmentation`'s random choices on coordinates alone, so that an image is then cropped and resized once.

The choices have the distributions of the torchvision transforms that define the augmentation, and take their ranges
from those. No zoomed-out canvas is ever made, and the colours are left to `ops.prepare_images` on the training device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from fastdet import ops
from fastdet.inference.batching import resize

COLOUR_STEPS = 4  # brightness, contrast, saturation with hue, and an order of the channels

_GREY = np.array([0.2989, 0.587, 0.114])
_UNCHANGED = np.tile(np.append(np.eye(3, 4), 0).astype(np.float32), (COLOUR_STEPS, 1))
_SAMPLED_SIDE = 48  # contrast pivots on the image's mean grey, which so many rows and columns give within a level or so

Box = tuple[int, int, int, int]


@dataclass
class Variation:
    """What one draw does to an image."""

    window: Box  # of the image that is shown, which may reach past its edges
    kept: np.ndarray  # which boxes remain
    mirrored: bool = False
    fill: Sequence[int] = (0, 0, 0)  # of what the window shows beyond the image
    colours: list[tuple[str, Any]] = field(default_factory=list)  # adjustments and their amounts, in order

    @property
    def size(self) -> tuple[int, int]:
        return self.window[3] - self.window[1], self.window[2] - self.window[0]

    def place(self, image: Tensor, boxes: np.ndarray, canvas: np.ndarray) -> tuple[np.ndarray, Box]:
        """Draws the window on `canvas`, `[h, w, 3]`. Returns the kept boxes there, and the region that is not fill."""
        window, (height, width) = np.array(self.window), canvas.shape[:2]
        shown = window.clip(0, [image.shape[2], image.shape[1]] * 2)
        scale = np.array([width / self.size[1], height / self.size[0]] * 2)
        region = np.rint((shown - _corners(window)[0]) * scale).astype(int)
        region[:2] = np.minimum(region[:2], [width - 1, height - 1])
        region[2:] = np.maximum(region[2:], region[:2] + 1)
        if (shown != window).any():
            canvas[0] = self.fill
            canvas[1:] = canvas[0]
        # The boxes follow the region as it was rounded, so that they stay on their pixels.
        first, last = _corners(shown)
        shares = (boxes[self.kept].clip(first, last) - first) / (last - first)
        left, top, right, bottom = shown.tolist()
        pixels = resize(image[:, top:bottom, left:right], (int(region[3] - region[1]), int(region[2] - region[0])))
        pixels = pixels.permute(1, 2, 0)
        if self.mirrored:
            pixels, region[0::2], shares[:, 0::2] = pixels.flip(1), width - region[2::-2], 1 - shares[:, 2::-2]
        left, top, right, bottom = region.tolist()
        torch.from_numpy(canvas[top:bottom, left:right]).copy_(pixels)
        first, last = _corners(region)
        return first + shares * (last - first), (left, top, right, bottom)

    def colour_steps(self, image: Tensor) -> np.ndarray:
        """The `[COLOUR_STEPS, 13]` that `ops.prepare_images` takes."""
        steps, count = _UNCHANGED.copy(), 0
        for kind, amount in self.colours:
            if kind == "hue":  # joins the step before it
                count = max(count, 1)
                steps[count - 1, 12] = amount
                continue
            matrix = steps[count, :12].reshape(3, 4)
            matrix[:] = matrix[amount] if kind == "order" else matrix * amount
            if kind == "saturation":
                matrix[:, :3] += (1 - amount) * _GREY
            elif kind == "contrast":
                matrix[:, 3] = (1 - amount) * _mean_grey(image, steps[:count])
            count += 1
        return steps


def draw_variation(
    transforms: Sequence[Any], size: tuple[int, int], boxes: np.ndarray, random: np.random.Generator
) -> Variation:
    """For an image of `size` with `boxes`. Of the `transforms`, those that move pixels come after those of colour."""
    variation = Variation((0, 0, size[1], size[0]), np.ones(len(boxes), bool))
    for transform in transforms:
        _DRAWS[type(transform)](variation, transform, boxes, random)
    return variation


def _distort(variation: Variation, transform: Any, boxes: np.ndarray, random: np.random.Generator) -> None:
    order = ["brightness", "saturation", "hue"]
    order.insert(1 if random.random() < 0.5 else 3, "contrast")
    chosen = [kind for kind in order if random.random() < transform.p]
    variation.colours += [(kind, random.uniform(*getattr(transform, kind))) for kind in chosen]
    if random.random() < transform.p:
        variation.colours.append(("order", random.permutation(3)))


def _jitter(variation: Variation, transform: Any, boxes: np.ndarray, random: np.random.Generator) -> None:
    kinds = [kind for kind in ("brightness", "contrast", "saturation", "hue") if getattr(transform, kind)]
    random.shuffle(kinds)
    variation.colours += [(kind, random.uniform(*getattr(transform, kind))) for kind in kinds]


def _zoom_out(variation: Variation, transform: Any, boxes: np.ndarray, random: np.random.Generator) -> None:
    if random.random() < transform.p:
        ratio, own = random.uniform(*transform.side_range), np.array(variation.size[::-1])
        canvas = (own * ratio).astype(int)
        corner = variation.window[:2] - ((canvas - own) * random.random(2)).astype(int)
        variation.window, variation.fill = (*corner.tolist(), *(corner + canvas).tolist()), transform.fill


def _crop(variation: Variation, transform: Any, boxes: np.ndarray, random: np.random.Generator) -> None:
    """Takes the first of the trials that has an allowed shape, and holds a box's centre and overlaps it enough."""
    whole, centres = np.array(variation.size[::-1]), (boxes[:, :2] + boxes[:, 2:]) / 2
    while len(boxes) and (least := transform.options[random.integers(len(transform.options))]) < 1:
        sizes = (whole * random.uniform(transform.min_scale, transform.max_scale, (transform.trials, 2))).astype(int)
        starts = variation.window[:2] + ((whole - sizes) * random.random((transform.trials, 2))).astype(int)
        first, last = starts[:, None], (starts + sizes)[:, None]
        inside = ((first < centres) & (centres < last)).all(2)
        shared = (np.minimum(boxes[:, 2:], last) - np.maximum(boxes[:, :2], first)).prod(2)
        union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + sizes.prod(1)[:, None] - shared
        width, height = sizes.T
        shaped = (transform.min_aspect_ratio * height <= width) & (width <= transform.max_aspect_ratio * height)
        if (good := shaped & (inside & (shared >= least * union)).any(1)).any():
            trial = good.argmax()
            variation.window, variation.kept = (*starts[trial].tolist(), *last[trial, 0].tolist()), inside[trial]
            return


def _flip(variation: Variation, transform: Any, boxes: np.ndarray, random: np.random.Generator) -> None:
    variation.mirrored = random.random() < transform.p


_DRAWS = {
    v2.RandomPhotometricDistort: _distort,
    v2.ColorJitter: _jitter,
    v2.RandomZoomOut: _zoom_out,
    v2.RandomIoUCrop: _crop,
    v2.RandomHorizontalFlip: _flip,
}


def _corners(box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A box's first and last corner, each twice, to go with rows of `(x1, y1, x2, y2)`."""
    return box[[0, 1, 0, 1]], box[[2, 3, 2, 3]]


def _mean_grey(image: Tensor, steps: np.ndarray) -> float:
    """Of the whole image, after the colour `steps`."""
    rows, columns = (max(1, side // _SAMPLED_SIDE) for side in image.shape[1:])
    sample = image[:, rows // 2 :: rows, columns // 2 :: columns]
    colours = ops.prepare_images(
        [sample], [(sample.shape[1], sample.shape[2])], color_steps=torch.from_numpy(steps)[None]
    )
    return float(colours.numpy().reshape(3, -1).mean(1) @ _GREY)
