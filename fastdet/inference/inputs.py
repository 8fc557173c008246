"""The kinds of image that `predict` takes."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import TypeAlias

import numpy as np
from PIL import Image
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.checks import check_image, describe
from fastdet.inference.protocol import Configured
from fastdet.pixels import with_range

AnyImage: TypeAlias = Tensor | np.ndarray | Image.Image | str | PathLike[str]
Images: TypeAlias = AnyImage | Iterable[AnyImage]


def as_tensors(model: Configured, images: Images) -> Iterator[Tensor]:
    """Each image as uint8 `[3, H, W]`. A file is read when its turn comes."""
    if isinstance(images, Image.Image | str | PathLike) or (
        isinstance(images, Tensor | np.ndarray) and images.ndim < 4
    ):
        images = [images]
    if not isinstance(images, Iterable):
        raise FastdetError(f"images must be an image or a list of images, got {describe(images)}")
    for index, image in enumerate(images):
        yield as_tensor(model, image, f"image {index}")


def as_tensor(model: Configured, image: AnyImage, where: str = "image") -> Tensor:
    """One image as the model sees it: deep pixels become bytes by the range that it was trained with."""
    if isinstance(image, Tensor):
        check_image(image, where)
        return with_range(image, model.config.pixel_range)
    from fastdet.data.samples import read_any  # takes a second, which callers with tensors need not wait

    return read_any(image, model.config.pixel_range, where)
