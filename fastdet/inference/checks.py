"""Checks of what a caller hands to a detector, which never wait for the device, and of what a kernel returns."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.nn.boxes import Targets, is_filled
from fastdet.ops.private_torch import assert_on_device


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"


def first_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".partition("\n")[0]


def check_batch(batch: Tensor, image_sizes: Tensor | None, device: torch.device) -> None:
    if not isinstance(batch, Tensor) or batch.ndim != 4 or batch.shape[1] != 3 or not batch.is_floating_point():
        raise FastdetError(
            f"batch must be a float tensor [B, 3, H, W] of RGB in 0 to 1, got {describe(batch)}. "
            "For a list of uint8 images, use predict()"
        )
    if batch.shape[2] == 0 or batch.shape[3] == 0:
        raise FastdetError(f"batch has no pixels: {describe(batch)}")
    _check_device("batch", batch, device)
    if image_sizes is not None:
        _check_tensor("image_sizes", image_sizes, (batch.shape[0], 2), device)


def checked_targets(targets: object, images: int, num_classes: int, device: torch.device) -> Targets:
    """`targets` with fp32 boxes and int64 labels. Values are asserted where they lie: on a GPU, asynchronously."""
    if isinstance(targets, list | tuple) and not isinstance(targets, Targets) and targets:
        if not all(map(_is_one_images, targets)):
            raise FastdetError("each of targets must hold tensors boxes [N, 4] and labels [N], as for Targets.pad")
        targets = Targets.pad(targets).to(device)
    if not isinstance(targets, Targets):
        raise FastdetError(f"targets must be a Targets or a list of dicts, got {describe(targets)}")
    if not isinstance(targets.boxes, Tensor) or targets.boxes.ndim != 3:
        raise FastdetError(f"targets.boxes must be a tensor [B, G, 4], got {describe(targets.boxes)}")
    rows = targets.boxes.shape[1]
    _check_tensor("targets.boxes", targets.boxes, (images, rows, 4), device)
    _check_tensor("targets.labels", targets.labels, (images, rows), device)
    _check_tensor("targets.counts", targets.counts, (images,), device)
    if targets.labels.is_floating_point():
        raise FastdetError(f"targets.labels must hold integers, got {describe(targets.labels)}")
    labels, counts = targets.labels.long(), targets.counts.long()
    known = ((labels >= 0) & (labels < num_classes)) | ~is_filled(counts, rows)
    message = f"targets.labels must be from 0 to {num_classes - 1}: the background has no label"
    assert_on_device(known.all(), f"{message}, unlike in torchvision, which counts from 1")
    assert_on_device(((counts >= 0) & (counts <= rows)).all(), "targets.counts exceeds the rows of targets.boxes")
    return Targets(targets.boxes.float(), labels, counts)


def check_image(image: Tensor, name: str) -> None:
    shaped = isinstance(image, Tensor) and image.ndim == 3 and image.shape[0] == 3 and image.numel() > 0
    if not shaped or image.dtype != torch.uint8:
        raise FastdetError(f"{name} must be a uint8 RGB tensor [3, H, W], got {describe(image)}")


def relative_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The largest norm of a difference over the norm of what was wanted. It is NaN if any value is."""
    pairs = ((one.float(), other.float()) for one, other in zip(found, wanted, strict=True))
    return float(torch.stack([(one - other).norm() / other.norm().clamp(min=1e-30) for one, other in pairs]).max())


def _is_one_images(target: object) -> bool:
    boxes, labels = (target.get(name) if isinstance(target, Mapping) else None for name in ("boxes", "labels"))
    if not (isinstance(boxes, Tensor) and isinstance(labels, Tensor)):
        return False
    return labels.ndim == 1 and boxes.numel() == 4 * len(labels)


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        raise FastdetError(f"{name} must be a tensor {list(shape)}, got {describe(tensor)}")
    _check_device(name, tensor, device)


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise FastdetError(f"{name} is on {tensor.device} but the model is on {device}")
