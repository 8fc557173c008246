"""The kinds of image that `predict` takes."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import TypeAlias

import numpy as np
from PIL import Image
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.inference.checks import check_image, describe
from fastdet.inference.protocol import Network

AnyImage: TypeAlias = Tensor | np.ndarray | Image.Image | str | PathLike[str]
Images: TypeAlias = AnyImage | Iterable[AnyImage]


def as_tensors(model: Network, images: Images) -> Iterator[Tensor]:
    """Each image as uint8 `[3, H, W]`. A file is read when its turn comes."""
    if isinstance(images, Image.Image | str | PathLike) or (
        isinstance(images, Tensor | np.ndarray) and images.ndim < 4
    ):
        images = [images]
    if not isinstance(images, Iterable):
        raise FastdetError(f"images must be an image or a list of images, got {describe(images)}")
    for index, image in enumerate(images):
        if isinstance(image, Tensor):
            check_image(image, f"image {index}")
            yield image
        else:
            from fastdet.data.samples import read_any  # takes a second, which callers with tensors need not wait

            yield read_any(image, model.config.pixel_range, f"image {index}")
