"""Decoding and saving images. Every size and pixel here is upright: the EXIF rotation has been applied."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from torch import Tensor

from fastdet.errors import FastdetError

PixelRange = Literal["used", "full"]

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".gif", ".tga"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".jpx", *_HEIF_SUFFIXES}
)

_OUTLIERS = 1e-4  # the share of values at each end that may be a sensor's dead or hot pixels
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}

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


def read_image(path: str | Path, pixel_range: PixelRange = "used") -> Tensor:
    """The image as upright RGB, uint8 `[3, H, W]`, whether it is stored as grey, RGBA, CMYK, palette or 16-bit.

    Args:
        path: The image's file.
        pixel_range: What becomes 0 to 255 in an image of more than 8 bits. `used` is its own darkest to brightest
            value. `full` is 0 to 65,535, or 0 to 1 for floats. A model's own is `model.config.pixel_range`.
    """
    return read_interleaved(Path(path), pixel_range).contiguous()


def read_interleaved(path: Path, pixel_range: PixelRange) -> Tensor:
    """As `read_image`, but each pixel's colours stay side by side in memory, which saves a copy."""
    with open_image(path) as image:
        return read_pixels(image, path, pixel_range)


def read_pixels(image: ImageFile.ImageFile, path: Path, pixel_range: PixelRange) -> Tensor:
    """As `read_interleaved`, for the frame that `image`, from `open_image(path)`, is at."""
    low_bytes = _low_bytes(path, image) if pixel_range == "used" else None
    if low_bytes is not None:
        pixels = _stretched(np.asarray(upright(image)).astype(np.uint16)[..., :3] << 8 | low_bytes)
    else:
        pixels = np.array(_to_rgb(upright(image), pixel_range))
    return torch.from_numpy(pixels).permute(2, 0, 1)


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
    """Saves an image. It never replaces a file or leaves half of one.

    Args:
        image: uint8 `[3, H, W]`.
        path: The new file, whose suffix names the format.
    """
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
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Pillow's image, with every way in which it can fail turned into an error that names the file."""
    if not path.is_file():
        raise FastdetError(f"{path}: the image is missing")
    if path.suffix.lower() in _HEIF_SUFFIXES:
        from pi_heif import register_heif_opener

        register_heif_opener()
    try:
        # Given a name, Pillow maps an uncompressed file into memory, and gets the shape of a turned TIFF wrong.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except UnidentifiedImageError as error:
        raise FastdetError(f"{path}: not an image, or in a format that Pillow cannot read") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise FastdetError(f"{path}: cannot read the image: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def to_bytes(image: Image.Image | np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """A Pillow image as upright RGB, or an array of more than 8 bits, scaled as by `read_image`."""
    if isinstance(image, Image.Image):
        return np.asarray(_to_rgb(upright(image), pixel_range))
    return _stretched(image) if pixel_range == "used" else _scaled(image)


def _orientation(image: Image.Image) -> int:
    # The base class reads the header alone, where PNG's override decodes every pixel. Pillow turns TIFFs itself.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _to_rgb(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these at 255
        image = Image.fromarray(to_bytes(np.asarray(image), pixel_range))
    elif image.mode == "P":
        image = image.convert("RGBA")  # going straight to RGB warns about a palette with transparency
    return image if image.mode == "RGB" else image.convert("RGB")


def _scaled(values: np.ndarray) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def _stretched(values: np.ndarray) -> np.ndarray:
    """The range in use as 0 to 255. NaN is black, and an image of one value keeps its brightness."""
    measured = values[np.isfinite(values)]
    if not measured.size:
        raise ValueError("none of its values is finite")
    skipped = min(int(measured.size * _OUTLIERS) + 1, measured.size // 100)
    ranks = [skipped, measured.size - 1 - skipped]
    low, high = map(float, np.partition(measured, ranks)[ranks])
    if low == high:
        low, high = float(measured.min()), float(measured.max())
    if low == high:
        low, high = 0, 1 if values.dtype.kind == "f" else 65535
    levels = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.rint(np.nan_to_num(levels).clip(0, 255)).astype(np.uint8)


def _low_bytes(path: Path, image: ImageFile.ImageFile) -> np.ndarray | None:
    """Of 16-bit colour, Pillow keeps the high bytes. Told that they lie in the other order, it gives the low ones."""
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    bands, _, order = str(arguments[0][0] if arguments and arguments[0] else "").partition(";")
    if bands not in ("RGB", "RGBA", "RGBX") or order not in _OTHER_BYTE:
        return None
    with open_image(path) as again:
        again.seek(image.tell())
        pairs = zip(again.tile, arguments, strict=True)
        again.tile = [tile._replace(args=(f"{bands};{_OTHER_BYTE[order]}", *old[1:])) for tile, old in pairs]
        return np.asarray(upright(again))[..., :3]
