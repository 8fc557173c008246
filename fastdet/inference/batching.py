"""From images of any sizes to padded batches, a few at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.inference.protocol import Detect, Network
from fastdet.inference.transfers import Download, upload

_SSD_PIXELS = 300 * 300
_IMAGES_HELD, _PIXELS_HELD = 8, 8_000_000


class View(NamedTuple):
    """An image, or a part of one, that takes one place in a batch."""

    pixels: Tensor  # uint8 [3, h, w]
    size: tuple[int, int]  # the height and width that it is resized to
    frame: tuple[int, int, int, int]  # the box that it covers in its image


# Starts to detect in views that are padded to one size. What it downloads are the rows of `detect_in_frames`.
Start = Callable[[Sequence[View], tuple[int, int]], Download]


def pixels_of(views: Sequence[View], size: tuple[int, int], device: torch.device, **pixel_format: Any) -> Tensor:
    """The batch. `pixel_format` holds options of `ops.prepare_images`, and by default gives what a detector takes."""
    images, sizes = [upload(view.pixels, device) for view in views], [view.size for view in views]
    return ops.prepare_images(images, sizes, size, **{"memory_format": torch.channels_last, **pixel_format})


def frames_of(views: Sequence[View], device: torch.device) -> Tensor:
    """The table `[B, 14]` that `detect_in_frames` reads, on the host and ready for an upload to `device`."""
    rows = [(h, w, w, h, w, h, x1, y1, x1, y1, x2, y2, x2, y2) for _, (h, w), (x1, y1, x2, y2) in views]
    return torch.tensor(rows, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")


def detect_in_frames(detect: Detect, pixels: Tensor, frames: Tensor) -> list[Tensor]:
    """One tensor `[B, K, 6]` of boxes in their images' pixels, scores and labels, which one copy can bring back."""
    boxes, scores, labels, _ = detect(pixels, frames[:, :2].long())
    sizes, starts, ends = frames[:, None, 2:].to(boxes.dtype).chunk(3, -1)
    # Dividing first maps the input's edge to exactly 1, so that no box ends a rounding error outside the image.
    return [torch.cat([starts.lerp(ends, boxes / sizes), scores[..., None], labels[..., None].to(boxes.dtype)], -1)]


def make_batch(model: Network, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Resizes and pads uint8 images. Returns the batch and its `image_sizes`, on the model's device."""
    views = [View(image, model.input_size(*image.shape[1:]), (0, 0, 0, 0)) for image in images]
    sizes = torch.tensor([view.size for view in views], device="cpu")
    return pixels_of(views, model.padded_size(*sizes.amax(0).tolist()), model.device), sizes.to(model.device)


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """A uint8 `[3, H, W]` image at another size, by antialiased bilinear interpolation."""
    if image.shape[1:] == size:
        return image
    batch = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # so that interleaved colours pass for channels_last
    if image.device.type == "cpu":  # only the CPU interpolates bytes, and several times faster than floats
        return F.interpolate(batch, size, mode="bilinear", antialias=True)[0]
    return F.interpolate(batch.float(), size, mode="bilinear", antialias=True)[0].round().byte()


def default_batch_size(shape: tuple[int, int], device: torch.device) -> int:
    """Few threads gain nothing from a batch: on one, SSD300 spends a quarter of a batch of 8 faulting in fresh maps."""
    images = min(8, max(1, torch.get_num_threads() // 4)) if device.type == "cpu" else 8
    return min(8, max(1, images * _SSD_PIXELS // (shape[0] * shape[1])))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards every layer has the mode that it had, as some may be frozen."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def predict_each(
    predict: Callable[[list[Tensor]], list[dict[str, Tensor]]],
    images: Iterable[Tensor],
    prepare: Callable[[list[Tensor]], list[Tensor]] | None = None,
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Each image, as `prepare` leaves it, with its detections. Only a few, or one large one, are in memory."""
    for chunk in _chunks(images):
        chunk = prepare(chunk) if prepare else chunk
        for image, found in zip(chunk, predict(chunk), strict=True):
            yield image, {name: column.cpu() for name, column in found.items()}


def _chunks(images: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    chunk: list[Tensor] = []
    for image in images:
        chunk.append(image)
        if len(chunk) == _IMAGES_HELD or sum(held[0].numel() for held in chunk) >= _PIXELS_HELD:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
