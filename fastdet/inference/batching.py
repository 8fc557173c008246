"""From images of any sizes to padded batches, a few at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet.inference.protocol import Network

_SSD_PIXELS = 300 * 300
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
    resized = [resize(image.to(model.device), model.input_size(*image.shape[1:])) for image in images]
    return pad_batch(resized, model.padded_size(*(max(image.shape[axis] for image in resized) for axis in (1, 2))))


def pad_batch(images: Sequence[Tensor], shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The batch and `image_sizes` of uint8 images that fit in `shape`, on their device."""
    batch = torch.zeros(len(images), *shape, 3, device=images[0].device).permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image
    return batch.div_(255), torch.tensor([image.shape[1:] for image in images], device=batch.device)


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
