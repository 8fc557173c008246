"""From images of any sizes to padded batches, and from padded detections back to each image."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.inference.checks import check_images
from fastdet.inference.protocol import Network
from fastdet.nn.boxes import Detections

_BATCH_PIXELS = 8 * 300 * 300
_IMAGES_HELD, _PIXELS_HELD = 8, 8_000_000


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """A uint8 `[3, H, W]` image at another size, by antialiased bilinear interpolation."""
    if image.shape[1:] == size:
        return image
    if image.device.type == "cpu":  # only the CPU interpolates bytes, and several times faster than floats
        return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    return F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0].round().byte()


def make_batch(model: Network, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Resizes and pads uint8 images. Returns the batch and its `image_sizes`, on the model's device."""
    sizes = [model.input_size(*image.shape[1:]) for image in images]
    padded = model.padded_size(max(height for height, _ in sizes), max(width for _, width in sizes))
    batch = torch.zeros(len(images), *padded, 3, device=model.device).permute(0, 3, 1, 2)
    for slot, image, size in zip(batch, images, sizes, strict=True):
        slot[:, : size[0], : size[1]] = resize(image.to(model.device), size)
    return batch.div_(255), torch.tensor(sizes, device=model.device)


def predict_images(
    model: Network, detect: Callable[[Tensor, Tensor], Detections], images: Sequence[Tensor], batch_size: int | None
) -> list[dict[str, Tensor]]:
    images = images if isinstance(images, Tensor) else list(images)
    check_images(images)
    if batch_size is not None and batch_size < 1:
        raise FastdetError(f"batch_size must be at least 1, got {batch_size}")
    results: dict[int, dict[str, Tensor]] = {}
    for indices in _batches(model, images, batch_size):
        found = detect(*make_batch(model, [images[index] for index in indices]))
        for row, (index, count) in enumerate(zip(indices, found.counts.tolist(), strict=True)):
            boxes, scores, labels = (tensor[row, :count].to(images[index].device, copy=True) for tensor in found[:3])
            results[index] = {"boxes": _to_image(model, boxes, images[index]), "scores": scores, "labels": labels}
    return [results[index] for index in range(len(images))]


def _batches(model: Network, images: Sequence[Tensor], batch_size: int | None) -> Iterator[list[int]]:
    """Groups images of one padded size, since extra padding would make a result depend on the other images."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[model.padded_size(*model.input_size(*image.shape[1:]))].append(index)
    for (height, width), indices in groups.items():
        step = batch_size or min(8, max(1, _BATCH_PIXELS // (height * width)))
        yield from (indices[start : start + step] for start in range(0, len(indices), step))


def _to_image(model: Network, boxes: Tensor, image: Tensor) -> Tensor:
    height, width = image.shape[1:]
    input_height, input_width = model.input_size(height, width)
    # Dividing first maps the input's edge to exactly 1, so that no box ends a rounding error outside the image.
    return boxes / boxes.new_tensor([input_width, input_height] * 2) * boxes.new_tensor([width, height] * 2)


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
