"""`predict`: from a caller's images to each one's detections, in its own pixels."""

from collections import defaultdict

from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.batching import default_batch_size, make_batch
from fastdet.inference.inputs import Images, as_tensors
from fastdet.inference.protocol import Detect, Network
from fastdet.inference.tiling import predict_tiled


def predict_images(model: Network, detect: Detect, images: Images, batch_size: int | None) -> list[dict[str, Tensor]]:
    """Batches images of one padded size, since extra padding would make a result depend on the other images."""
    if batch_size is not None and batch_size < 1:
        raise FastdetError(f"batch_size must be at least 1, got {batch_size}")
    results: dict[int, dict[str, Tensor]] = {}
    waiting: dict[tuple[int, int], dict[int, Tensor]] = defaultdict(dict)
    for index, image in enumerate(as_tensors(model, images)):
        if 0 < model.config.tile < max(image.shape[1:]):
            results[index] = predict_tiled(model, detect, image, batch_size)
            continue
        shape = model.padded_size(*model.input_size(*image.shape[1:]))
        waiting[shape][index] = image
        if len(waiting[shape]) == (batch_size or default_batch_size(shape, model.device)):
            results |= _predict_batch(model, detect, waiting.pop(shape))
    for group in waiting.values():
        results |= _predict_batch(model, detect, group)
    return [results[index] for index in range(len(results))]


def _predict_batch(model: Network, detect: Detect, images: dict[int, Tensor]) -> dict[int, dict[str, Tensor]]:
    found, results = detect(*make_batch(model, list(images.values()))), {}
    for row, ((index, image), count) in enumerate(zip(images.items(), found.counts.tolist(), strict=True)):
        boxes, scores, labels = (tensor[row, :count].to(image.device, copy=True) for tensor in found[:3])
        results[index] = {"boxes": _to_image(model, boxes, image), "scores": scores, "labels": labels}
    return results


def _to_image(model: Network, boxes: Tensor, image: Tensor) -> Tensor:
    height, width = image.shape[1:]
    input_height, input_width = model.input_size(height, width)
    # Dividing first maps the input's edge to exactly 1, so that no box ends a rounding error outside the image.
    return boxes / boxes.new_tensor([input_width, input_height] * 2) * boxes.new_tensor([width, height] * 2)
