"""Decoding and saving images. Every size and pixel here is upright: the EXIF rotation has been applied."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from fastdet.errors import FastdetError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"})

# By EXIF orientation. Pillow's exif_transpose also rewrites the tags, and fails on those that cameras get wrong.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def read_image(path: str | Path) -> Tensor:
    """The image as upright RGB, uint8 `[3, H, W]`, whether it is stored as grey, RGBA, CMYK, palette or 16-bit."""
    with open_image(Path(path)) as image:
        pixels = np.array(_to_rgb(upright(image)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()


def read_size(path: Path, *, verify: bool = False) -> tuple[int, int]:
    """Upright `(height, width)` from the header. `verify` decodes the pixels too, which finds a truncated file."""
    with open_image(path) as image:
        width, height = image.size
        turned = _orientation(image) in _SIDEWAYS
        if verify:
            image.draft(None, (1, 1))  # a JPEG is then read to its end, but decoded at an eighth of its size
            image.load()
    return (width, height) if turned else (height, width)


def write_image(image: Tensor, path: Path) -> None:
    """Saves uint8 `[3, H, W]` in the format that the suffix names. Never replaces a file or leaves half of one."""
    encoded = io.BytesIO()
    picture = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    picture.save(encoded, Image.registered_extensions()[path.suffix.lower()], quality=95)
    created = False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            created = True
            file.write(encoded.getbuffer())
    except OSError as error:
        if created:
            path.unlink()
        raise FastdetError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Pillow's image, with every way in which it can fail turned into an error that names the file."""
    if not path.is_file():
        raise FastdetError(f"{path}: the image is missing")
    try:
        with Image.open(path) as image:
            yield image
    except UnidentifiedImageError as error:
        raise FastdetError(f"{path}: not an image, or in a format that Pillow cannot read") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise FastdetError(f"{path}: cannot read the image: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int:
    # The base class reads the header alone, where PNG's override decodes every pixel. Pillow turns TIFFs itself.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these at 255, which turns a 16-bit photograph white.
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # going straight to RGB warns about a palette with transparency
    return image.convert("RGB")
