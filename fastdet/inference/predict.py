"""`predict`: from a caller's images to each one's detections, in its own pixels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.batching import Start, View, default_batch_size, detect_in_frames, frames_of, pixels_of
from fastdet.inference.inputs import Images, as_tensors
from fastdet.inference.protocol import Network
from fastdet.inference.tiling import predict_tiled
from fastdet.inference.transfers import Download

Found = dict[str, Tensor]


def predict_eagerly(model: Network, images: Images, batch_size: int | None) -> list[Found]:
    def start(views: Sequence[View], size: tuple[int, int]) -> Download:
        frames = frames_of(views, model.device).to(model.device, non_blocking=True)
        return Download(detect_in_frames(model, pixels_of(views, size, model.device), frames))

    return predict_images(model, model.device, start, images, batch_size)


def predict_images(
    model: Network, device: torch.device, start: Start, images: Images, batch_size: int | None
) -> list[Found]:
    """Batches images of one padded size, since extra padding would make a result depend on the other images.

    A batch is started before the one ahead of it is waited for, so that the host prepares one while the GPU runs the
    other.
    """
    if batch_size is not None and batch_size < 1:
        raise FastdetError(f"batch_size must be at least 1, got {batch_size}")
    results: dict[int, Found] = {}
    waiting: dict[tuple[int, int], dict[int, View]] = defaultdict(dict)
    running: list[tuple[dict[int, torch.device], Download]] = []

    def finish(leave: int) -> None:
        while len(running) > leave:
            homes, download = running.pop(0)
            for (index, home), rows in zip(homes.items(), download.wait(), strict=True):
                results[index] = _columns(rows, home)

    def submit(size: tuple[int, int]) -> None:
        views = waiting.pop(size)
        running.append(({index: view.pixels.device for index, view in views.items()}, start([*views.values()], size)))
        finish(leave=1)

    for index, image in enumerate(as_tensors(model, images)):
        height, width = image.shape[1:]
        if 0 < model.config.tile < max(height, width):
            results[index] = predict_tiled(model, device, start, image, batch_size)
            continue
        view = View(image, model.input_size(height, width), (0, 0, width, height))
        size = model.padded_size(*view.size)
        waiting[size][index] = view
        if len(waiting[size]) == (batch_size or default_batch_size(size, device)):
            submit(size)
    for size in list(waiting):
        submit(size)
    finish(leave=0)
    return [results[index] for index in range(len(results))]


def _columns(rows: np.ndarray, device: torch.device) -> Found:
    """One image's rows of `detect_in_frames`. NumPy slices them in a quarter of torch's time."""
    rows = rows[: np.count_nonzero(rows[:, 5] >= 0)]
    columns = {"boxes": rows[:, :4].copy(), "scores": rows[:, 4].copy(), "labels": rows[:, 5].astype(np.int64)}
    return {
        name: torch.from_numpy(column).to(device, non_blocking=device.type == "cuda")
        for name, column in columns.items()
    }
