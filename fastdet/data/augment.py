"""Training augmentations. They draw only from torch's global generator, so seeding it fixes the result."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from fastdet.data.dataset import Target
from fastdet.data.samples import as_columns, as_pixels
from fastdet.errors import FastdetError

AugmentationName = Literal["ssd", "medium", "light", "flip", "none"]
Transform = Callable[[tv_tensors.Image, dict[str, Tensor]], tuple[Any, Any]]

_MEAN_COLOUR = (124, 116, 104)  # ImageNet's, which the models normalise to zero
_MAX_SIDE = 2048  # zooming a 12-megapixel photograph out 4× would take 576 MB, for detail that no model sees

_STEPS: dict[str, Callable[[], list[v2.Transform]]] = {
    "ssd": lambda: [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill=_MEAN_COLOUR),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
    ],
    "medium": lambda: [
        v2.ColorJitter(brightness=0.25, contrast=0.25, saturation=0.25),
        v2.RandomZoomOut(fill=_MEAN_COLOUR, side_range=(1.0, 2.0)),
        v2.RandomIoUCrop(min_scale=0.5, sampler_options=[0.0, 0.0, 0.0, 1.0]),
        v2.RandomHorizontalFlip(),
    ],
    "light": lambda: [
        v2.ColorJitter(brightness=0.15, contrast=0.15),
        v2.RandomZoomOut(fill=_MEAN_COLOUR, side_range=(1.0, 1.25), p=0.3),
        v2.RandomIoUCrop(min_scale=0.75, sampler_options=[0.0, 1.0]),  # any crop that holds an object, or no crop
        v2.RandomHorizontalFlip(),
    ],
    "flip": lambda: [v2.RandomHorizontalFlip()],
    "none": list,
}


class Augmentation:
    """Maps an `image`, uint8 `[3, H, W]`, and its `target` to a random variation of both.

    The result is a uint8 image of any size, and the objects that remain in it.

    Args:
        name: `ssd` is SSD's photometric distortion, zoom-out to 4×, minimum-IoU crop and flip. `medium` keeps the
            hues and zooms 2× either way, `light` is milder still, `flip` only mirrors, and `none` does nothing.
            It may also be a `torchvision.transforms.v2` transform, or any callable that maps an image and a dict of
            `boxes` and `labels` as those do. Only these two columns then come back.
    """

    def __init__(self, name: AugmentationName | Transform = "ssd") -> None:
        if not callable(name) and name not in _STEPS:
            raise FastdetError(f"unknown augmentation {name!r}; choose from {', '.join(_STEPS)}")
        self.steps: list[Any] = [] if callable(name) else _STEPS[name]()
        self.transform = name if callable(name) else None

    def __call__(self, image: Tensor, target: Target) -> tuple[Tensor, Target]:
        if self.transform is not None:
            return _transformed(self.transform, image, target)
        if not self.steps:
            return image, target
        size = (image.shape[1], image.shape[2])
        sample = tv_tensors.Image(image), tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size)
        if max(size) > _MAX_SIDE:
            sample = v2.Resize([max(1, round(side * _MAX_SIDE / max(size))) for side in size])(sample)
        for step in self.steps:
            sample = step(sample)
        image, boxes = (part.as_subclass(torch.Tensor) for part in sample)
        remains = (boxes[:, 2:] > boxes[:, :2]).all(1)  # a crop zeroes the boxes whose centres it loses
        return image, {name: column[remains] for name, column in {**target, "boxes": boxes}.items()}


def _transformed(transform: Transform, image: Tensor, target: Target) -> tuple[Tensor, Target]:
    boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=(image.shape[1], image.shape[2]))
    result, where = transform(tv_tensors.Image(image), {"boxes": boxes, "labels": target["labels"]}), "the augmentation"
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise FastdetError(f"{where} must return (image, target), got a {type(result).__name__}")
    image, columns = as_pixels(result[0], where), as_columns(result[1], None, where)
    corners = torch.from_numpy(columns["boxes"].clip(0, (image.shape[2], image.shape[1]) * 2)).float()
    remains = (corners[:, 2:] > corners[:, :2]).all(1)
    return image, {"boxes": corners[remains], "labels": torch.from_numpy(columns["labels"])[remains]}
