"""Detects in an image that is larger than a tile. Only a batch of its windows is on the device at a time."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.inference.batching import Start, View, default_batch_size, resize
from fastdet.inference.merging import merge
from fastdet.inference.protocol import Network
from fastdet.inference.transfers import upload
from fastdet.inference.windows import Window, grid, level_sides
from fastdet.nn.boxes import Detections

_BAND_PIXELS = 1 << 20


def predict_tiled(
    model: Network, device: torch.device, start: Start, image: Tensor, batch_size: int | None
) -> dict[str, Tensor]:
    config, (height, width) = model.config, image.shape[1:]
    sides = level_sides(height, width, config.tile)
    windows = [window for side in sides for window in grid(height, width, side, config.tile_overlap)]
    found = _detect_windows(model, device, start, image, windows, batch_size)
    boxes, scores, labels = merge(found, windows, config.class_agnostic)
    # `nms_iou` then holds between windows too. Soft-NMS would lower the scores a second time.
    classes = labels * (not config.class_agnostic)
    kept = ops.batched_nms(boxes, scores, classes, config.nms_iou) if config.nms == "hard" else slice(None)
    columns = {"boxes": boxes, "scores": scores, "labels": labels}
    return {name: column[kept].to(image.device) for name, column in columns.items()}


def _detect_windows(
    model: Network, device: torch.device, start: Start, image: Tensor, windows: Sequence[Window], batch_size: int | None
) -> Detections:
    """A row for each window, in the image's pixels. The first window is a tile, whose input shape they all get."""
    shape = model.padded_size(*model.input_size(*windows[0].size))
    step, running, batches = batch_size or default_batch_size(shape, device), [], []
    for first in range(0, len(windows), step):
        views = [View(each.of(image), _fitted(model, each, shape), each) for each in windows[first : first + step]]
        running.append(start([_shrunk(view, model.config.tile, device) for view in views], shape))
        if len(running) > 1:  # the device has the next batch to work on meanwhile
            batches.append(running.pop(0).wait().copy())
    rows = torch.from_numpy(np.concatenate([*batches, running[0].wait()]))
    labels = rows[..., 5].long()
    return Detections(rows[..., :4], rows[..., 4], labels, (labels >= 0).sum(1))


def _fitted(model: Network, window: Window, shape: tuple[int, int]) -> tuple[int, int]:
    height, width = model.input_size(*window.size)
    scale = min(1, shape[0] / height, shape[1] / width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _shrunk(view: View, tile: int, device: torch.device) -> View:
    """A view that is much larger than a tile goes to the device, and is resized there, in bands of rows."""
    (height, width), source_height = view.size, view.pixels.shape[1]
    bands = min(height, source_height, math.ceil(view.pixels[0].numel() / max(_BAND_PIXELS, tile**2)))
    if bands == 1:
        return view
    parts = []
    for top, bottom in pairwise(height * band // bands for band in range(bands + 1)):
        band = view.pixels[:, round(top * source_height / height) : round(bottom * source_height / height)]
        parts.append(resize(upload(band, device), (bottom - top, width)))
    return view._replace(pixels=torch.cat(parts, 1))
