"""Detects in an image that is larger than a tile. Only a batch of its windows is on the device at a time."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastdet import ops
from fastdet.inference.batching import default_batch_size, pad_batch, resize
from fastdet.inference.merging import merge
from fastdet.inference.protocol import Detect, Network
from fastdet.inference.windows import Window, grid, level_sides
from fastdet.nn.boxes import Detections

_BAND_PIXELS = 1 << 20


def predict_tiled(model: Network, detect: Detect, image: Tensor, batch_size: int | None) -> dict[str, Tensor]:
    config, (height, width) = model.config, image.shape[1:]
    sides = level_sides(height, width, config.tile)
    windows = [window for side in sides for window in grid(height, width, side, config.tile_overlap)]
    found = _detect_windows(model, detect, image, windows, batch_size)
    boxes, scores, labels = merge(found, windows, config.class_agnostic)
    # `nms_iou` then holds between windows too. Soft-NMS would lower the scores a second time.
    classes = labels * (not config.class_agnostic)
    kept = ops.batched_nms(boxes, scores, classes, config.nms_iou) if config.nms == "hard" else slice(None)
    columns = {"boxes": boxes, "scores": scores, "labels": labels}
    return {name: column[kept].to(image.device) for name, column in columns.items()}


def _detect_windows(
    model: Network, detect: Detect, image: Tensor, windows: Sequence[Window], batch_size: int | None
) -> Detections:
    """A row for each window, in the image's pixels. The first window is a tile, whose input shape they all get."""
    shape = model.padded_size(*model.input_size(*windows[0].size))
    step, batches = batch_size or default_batch_size(shape, model.device), []
    for start in range(0, len(windows), step):
        chunk = windows[start : start + step]
        views = [_resized(model, window.of(image), _fitted(model, window, shape)) for window in chunk]
        batch, sizes = pad_batch(views, shape)
        found = detect(batch, sizes)
        frames = found.boxes.new_tensor(chunk)[:, None]
        corners, ends = frames[..., :2].repeat(1, 1, 2), frames[..., 2:].repeat(1, 1, 2)
        batches.append(found._replace(boxes=corners.lerp(ends, found.boxes / sizes.flip(1).repeat(1, 2)[:, None])))
    return Detections(*map(torch.cat, zip(*batches, strict=True)))


def _fitted(model: Network, window: Window, shape: tuple[int, int]) -> tuple[int, int]:
    height, width = model.input_size(*window.size)
    scale = min(1, shape[0] / height, shape[1] / width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _resized(model: Network, view: Tensor, size: tuple[int, int]) -> Tensor:
    """A view larger than a tile goes to the device, and is shrunk there, in bands of rows."""
    bands = min(size[0], view.shape[1], math.ceil(view[0].numel() / max(_BAND_PIXELS, model.config.tile**2)))
    rows = [size[0] * band // bands for band in range(bands + 1)]
    parts = []
    for top, bottom in pairwise(rows):
        band = view[:, round(top * view.shape[1] / size[0]) : round(bottom * view.shape[1] / size[0])]
        parts.append(resize(band.to(model.device), (bottom - top, size[1])))
    return torch.cat(parts, 1)
