"""Decoding images. Every size and pixel here is upright: the EXIF rotation has been applied."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange, contiguous, to_image

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".gif", ".tga"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".jpx", *_HEIF_SUFFIXES}
)

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_END = b"\xff\xd9"
_SIDEWAYS, _ROWS_REVERSED, _COLUMNS_REVERSED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)  # EXIF's orientations


def read_image(path: str | Path, pixel_range: PixelRange | None = None) -> Tensor:
    """The image as upright RGB, uint8 `[3, H, W]`, whether it is stored as grey, RGBA, CMYK, palette or 16-bit.

    Args:
        path: The image's file.
        pixel_range: For an image of more than 8 bits, the range of values that is scaled to 0 to 255. It is a pair
            `(low, high)`, or `used` for the image's own minimum and maximum, or `full` for 0 to 65,535 (0 to 1 for
            floats). None scales as `used` does, but keeps the original values with the tensor, so that a model's
            `predict` can apply its own range.
    """
    return contiguous(read_interleaved(Path(path), pixel_range))


def read_interleaved(path: Path, pixel_range: PixelRange | None) -> Tensor:
    """As `read_image`, but each pixel's colours stay side by side in memory, which saves a copy."""
    with open_pages(path) as pages:
        return to_image(values_of(next(pages), path), pixel_range)


def read_size(path: Path, *, verify: bool = False) -> tuple[int, int]:
    """Upright `(height, width)` from the header. `verify` decodes the pixels too, which finds a truncated file."""
    with open_pages(path) as pages:
        page = next(pages)
        width, height = page.size if isinstance(page, Image.Image) else (page.imagewidth, page.imagelength)
        if verify and isinstance(page, Image.Image):
            page.draft(None, (1, 1))  # a JPEG is then read to its end, but decoded at an eighth of its size
            page.load()
        elif verify:
            values_of(page, path)
        return (width, height) if _orientation(page) in _SIDEWAYS else (height, width)


def is_deep(path: Path) -> bool:
    """Whether the header indicates values of more than 8 bits."""
    with open_pages(path) as pages:
        page = next(pages)
        if isinstance(page, Image.Image):
            return page.mode[0] in "IF" or _loses_depth(page)
        return page.dtype not in (np.uint8, bool)


def open_bytes(path: Path) -> BinaryIO:
    """An image's encoded bytes. LabelMe's JSON file stands for the picture that it holds."""
    if path.suffix.lower() != ".json":
        return path.open("rb")
    return io.BytesIO(base64.b64decode(json.loads(path.read_bytes())["imageData"]))


def _bytes_of(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read()


@contextmanager
def open_pages(path: Path) -> Iterator[Iterator[Any]]:
    """tifffile's pages of a TIFF, or else Pillow's one image. Every failure becomes an error that names the file."""
    if not path.is_file():
        raise FastdetError(f"{path}: the image is missing")
    if path.suffix.lower() in _HEIF_SUFFIXES:
        from pi_heif import register_heif_opener

        register_heif_opener()
    try:
        with open_bytes(path) as file:
            is_tiff = file.read(4) in _TIFF_STARTS
            file.seek(0)
            if is_tiff:
                from fastdet.data import tiff
            with tiff.TiffFile(file) if is_tiff else Image.open(file) as opened:
                yield iter([opened]) if isinstance(opened, Image.Image) else tiff.pages(opened)
    except UnidentifiedImageError as error:
        raise FastdetError(f"{path}: not an image, or in a format that Pillow cannot read") from error
    except Exception as error:  # a damaged file can fail anywhere in a decoder, with any type of error
        raise FastdetError(f"{path}: cannot read the image: {error}") from error


def values_of(page: Any, path: Path | None = None) -> np.ndarray:
    """Upright `[H, W, 1]` or RGB `[H, W, 3]` of a TIFF's page or a PIL image, with any no-data values masked."""
    if path and not isinstance(page, Image.Image):
        from fastdet.data import tiff

        return tiff.masked(_upright(tiff.samples(page, path), page), page)
    if path and _loses_depth(page):
        from imagecodecs import jpeg2k_decode, png_decode

        values = np.atleast_3d((png_decode if page.format == "PNG" else jpeg2k_decode)(_bytes_of(path)))
        if values.dtype != np.uint8:
            return _upright(values[..., : 3 if values.shape[2] > 2 else 1], page)
    if path and (page.format, page.mode) == ("JPEG", "RGB") and (content := _bytes_of(path)).endswith(_JPEG_END):
        from imagecodecs import jpeg8_decode

        # The same pixels as Pillow's, without its two copies. Only Pillow reports a file that was cut short.
        return _upright(jpeg8_decode(content, outcolorspace="RGB"), page)
    if page.mode == "RGB" or page.mode[0] in "IF":  # Pillow's own conversion clips the deep modes at 255
        return _upright(np.atleast_3d(np.array(page)), page)
    # Going straight from a palette to RGB warns about its transparency.
    return _upright(np.array((page.convert("RGBA") if page.mode == "P" else page).convert("RGB")), page)


def turned(values: np.ndarray, sideways: bool, rows_reversed: bool, columns_reversed: bool) -> np.ndarray:
    """`[H, W, C]`, transposed if it lies `sideways`, and then mirrored."""
    pixels = np.ascontiguousarray(values).view(f"V{values[0, 0].nbytes}")  # whole pixels turn twice as fast as bytes
    pixels = (pixels.swapaxes(0, 1) if sideways else pixels)[:: 1 - 2 * rows_reversed, :: 1 - 2 * columns_reversed]
    return np.ascontiguousarray(pixels).view(values.dtype)


def _upright(values: np.ndarray, page: Any) -> np.ndarray:
    orientation = _orientation(page)  # Pillow's exif_transpose fails on other tags, which cameras get wrong
    return turned(values, *(orientation in kind for kind in (_SIDEWAYS, _ROWS_REVERSED, _COLUMNS_REVERSED)))


def _orientation(page: Any) -> int:
    if not isinstance(page, Image.Image):
        return page.tags.valueof("Orientation", 1)
    # The base class reads the header alone, where PNG's override decodes every pixel. Pillow turns TIFFs itself.
    return 1 if page.format == "TIFF" else Image.Image.getexif(page).get(ExifTags.Base.Orientation, 1)


def _loses_depth(image: Any) -> bool:
    """Of deep colour, Pillow keeps only the high bytes. It does not tell a JPEG 2000 file's depth."""
    is_deep_png = image.format == "PNG" and not image.is_animated and ";16" in str(image.tile)
    return image.mode in ("RGB", "RGBA") and (is_deep_png or image.format == "JPEG2000")
