"""Detections drawn on their image. It is NumPy alone, and text is rendered once, so that it keeps up with a video."""

import colorsys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from fastdet.fonts import drawable

Colour = tuple[int, ...]

_COLOURS = (
    "#1463ff",
    "#ff7a00",
    "#00c84b",
    "#e6143c",
    "#a23cf0",
    "#00d2dc",
    "#ff5ac8",
    "#ffdc00",
    "#8c5028",
    "#a0f03c",
)
_SMALLEST_TEXT = 10
_CROWD = 50  # among more boxes than this, names are clutter
_MOST_LABELS = 200
_MOST_HIDDEN = 0.2  # the share of any box that a label may cover


class _Label(NamedTuple):
    pixels: np.ndarray
    left: int
    top: int
    named: bool = False

    @property
    def where(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.pixels.shape[0]), slice(self.left, self.left + self.pixels.shape[1])


def draw_detections(
    image: Tensor, found: Mapping[str, Tensor], class_names: Sequence[str], threshold: float = 0.5
) -> Tensor:
    """A uint8 `[3, H, W]` image with the boxes of one `predict` result that score at least `threshold`.

    Boxes are labelled in order of score. Each gets its class name and score, or only its score, wherever that covers no
    other label and little of any box. In a crowded image only the best boxes are labelled, with their scores. If any
    name is left out, a legend shows the classes' colours.
    """
    boxes, scores, labels = (found[name].detach().cpu().numpy() for name in ("boxes", "scores", "labels"))
    shown = np.flatnonzero(scores >= threshold)
    if len(shown) == 0:
        return image
    shown = shown[np.argsort(-scores[shown], kind="stable")]
    canvas = image.cpu().numpy().transpose(1, 2, 0).copy()
    height, width = canvas.shape[:2]
    boxes = boxes[shown].round().clip(0, [width - 1, height - 1] * 2).astype(np.int32)
    boxes[:, 2:] += 1
    scores, labels = scores[shown].tolist(), labels[shown].tolist()
    choices = _choices(boxes, _tags(boxes, scores, labels, class_names, height, width), height, width)
    placed, legend = _place(choices, [], height, width), []
    if sum(label.named for label in placed) < len(boxes):
        legend = list(_legend(labels, class_names, height, width))
        placed = _place(choices, legend, height, width)
    lines = (_thickness(boxes) // 16).clip(1 + max(height, width) // 2500, max(2, max(height, width) // 500))
    for box, line, label in reversed(list(zip(boxes.tolist(), lines.tolist(), labels, strict=True))):
        _outline(canvas, box, line, _colour(label))
    for entry in placed + legend:
        canvas[entry.where] = entry.pixels
    return torch.from_numpy(canvas).permute(2, 0, 1)


def _thickness(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).min(1)


def _tags(
    boxes: np.ndarray, scores: list[float], labels: list[int], class_names: Sequence[str], height: int, width: int
) -> list[list[np.ndarray]]:
    """What the best boxes' labels may say. The text suits the boxes, but is legible in a large image seen whole."""
    side, crowded = max(height, width), len(boxes) > _CROWD
    size = max(_SMALLEST_TEXT, round(np.clip(np.median(_thickness(boxes)) / 4, side / 160, side / 55)))
    most = min(_MOST_LABELS, 1 + height * width // (75 * size**2)) if crowded else _CROWD  # about 5% of the image
    tags = []
    for score, label in zip(scores[:most], labels, strict=False):
        texts = [f"{score:.2f}"] if crowded else [f"{class_names[label]} {score:.2f}", f"{score:.2f}"]
        tags.append([_tag(text, size, _colour(label)) for text in texts])
    return tags


def _choices(boxes: np.ndarray, tags: list[list[np.ndarray]], height: int, width: int) -> list[list[_Label]]:
    """For each box with `tags`, the places along its edge where one hides little, in order of preference."""
    sizes = np.array([[tag.shape[:2] for tag in own] for own in tags], np.int32)
    tall, wide = sizes[:, :, :1], sizes[:, :, 1:]  # [box, tag, 1]
    x1, y1, x2, y2 = boxes[: len(tags)].T[:, :, None, None]
    corners = [(x1, y1 - tall), (x1, y1), (x1, y2), (x2 - wide, y1 - tall), (x2 - wide, y2), (x1, y2 - tall)]
    left, top = (np.concatenate([side + 0 * wide for side in sides], 2) for sides in zip(*corners, strict=True))
    left = np.minimum(left.clip(0), width - wide)
    fits = (left >= 0) & (top >= 0) & (top + tall <= height)
    places = np.stack([left, top, left + wide, top + tall], 3)
    # Only the boxes that reach a box's surroundings can lie under its label.
    reach = np.concatenate([places[..., :2].min((1, 2)), places[..., 2:].max((1, 2))], 1)
    own, other = np.nonzero(_shared(reach[:, None], boxes))
    hides = _shared(places[own], boxes[other, None, None]) > _MOST_HIDDEN * _shared(boxes, boxes)[other, None, None]
    pair, tag, place = np.nonzero(hides)
    fits[own[pair], tag, place] = False
    choices: list[list[_Label]] = [[] for _ in tags]
    for (box, kind, _), corner in zip(np.argwhere(fits).tolist(), places[fits][:, :2].tolist(), strict=True):
        choices[box].append(_Label(tags[box][kind], corner[0], corner[1], kind < len(tags[box]) - 1))
    return choices


def _shared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that two boxes have in common."""
    wide, tall = (
        (
            np.minimum(first[..., axis + 2], second[..., axis + 2]) - np.maximum(first[..., axis], second[..., axis])
        ).clip(0)
        for axis in (0, 1)
    )
    return wide * tall


def _place(choices: list[list[_Label]], legend: list[_Label], height: int, width: int) -> list[_Label]:
    """Of each box's `choices`, the first that covers neither an earlier label nor the `legend`."""
    taken, placed = np.zeros((height, width), bool), []
    for entry in legend:
        taken[entry.where] = True
    for own in choices:
        if label := next((label for label in own if not taken[label.where].any()), None):
            taken[label.where] = True
            placed.append(label)
    return placed


def _legend(labels: list[int], class_names: Sequence[str], height: int, width: int) -> Iterator[_Label]:
    """Each class and its count, in lines along the top edge, over at most a quarter of the image."""
    left, top, size = 0, 0, max(_SMALLEST_TEXT, max(height, width) // 90)
    for label, count in sorted(Counter(labels).items()):
        tag = _tag(f"{class_names[label]} ×{count}", size, _colour(label))[:, :width]
        if left + tag.shape[1] > width:
            left, top = 0, top + len(tag)
        if top + len(tag) <= height / 4:
            yield _Label(tag, left, top)
        left += tag.shape[1]


@lru_cache(1024)
def _tag(text: str, size: int, colour: Colour) -> np.ndarray:
    """The text in white or black on the colour, uint8 `[h, w, 3]`."""
    words = [_lettering(word, size) for word in text.rsplit(" ", 1)]
    ink = 0 if np.dot(colour, (0.299, 0.587, 0.114)) > 120 else 255
    return np.linspace(colour, [ink] * 3, 256).round().astype(np.uint8).take(np.hstack(words), 0)


@lru_cache(4096)
def _lettering(text: str, size: int) -> np.ndarray:
    """How much ink each pixel gets. A name and a score are rendered apart, as each comes again and again."""
    text, file = drawable(text)
    font, margin = _font(file, size), 1 + size // 8
    picture = Image.new("L", (round(font.getlength(text)) + 2 * margin, round(1.25 * size)))
    ImageDraw.Draw(picture).text((margin, size - size // 20), text, 255, font, anchor="ls")
    return np.asarray(picture)


_font = lru_cache(16)(ImageFont.truetype)


def _outline(canvas: np.ndarray, box: list[int], line: int, colour: Colour) -> None:
    inside, ink = canvas[box[1] : box[3], box[0] : box[2]], _ink(colour, canvas.shape[1])[: box[2] - box[0]]
    inside[:line] = inside[-line:] = ink
    inside[:, :line] = inside[:, -line:] = ink[:line]


@lru_cache(256)
def _ink(colour: Colour, length: int) -> np.ndarray:
    """NumPy copies a row several times faster than it repeats a pixel."""
    return np.tile(np.array(colour, np.uint8), (length, 1))


@lru_cache(4096)
def _colour(label: int) -> Colour:
    if label < len(_COLOURS):
        return ImageColor.getrgb(_COLOURS[label])
    shade = colorsys.hsv_to_rgb(label * 0.618034 % 1, (1, 0.55, 0.9)[label % 3], (1, 1, 0.65)[label % 3])
    return tuple(round(255 * value) for value in shade)
