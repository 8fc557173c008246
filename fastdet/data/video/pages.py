"""The frames of an image file: those of an animation, or a TIFF's pages."""

import struct
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from PIL import ExifTags, ImageFile

from fastdet.data.images import PixelRange, open_image, read_pixels
from fastdet.data.video.frame import Frame
from fastdet.errors import FastdetError

# Not MPO or HEIF, whose further images are a photograph's depth, gain map or other eye.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_SUFFIXES = (".gif", ".png", ".webp", ".avif", ".tif", ".tiff")
_REDUCED_OR_MASK = 0b101


def has_pages(path: Path) -> bool:
    """Whether the file holds more than one frame, even if the second is damaged."""
    if path.suffix.lower() not in _SUFFIXES:
        return False
    found = 0
    try:
        with open_image(path) as image:
            for _ in islice(_seek_each(image), 2):
                found += 1
    except FastdetError:
        return found > 0
    return found > 1


def read_pages(path: Path, pixel_range: PixelRange) -> Iterator[Frame]:
    with open_image(path) as image:
        timed, elapsed = image.format in _ANIMATED and getattr(image, "is_animated", False), 0.0
        for _ in _seek_each(image):
            pixels = read_pixels(image, path, pixel_range).contiguous()
            stated = image.info.get("duration", 0)
            milliseconds = stated if stated > 10 else 100  # as browsers play it
            yield Frame(pixels, elapsed / 1000, milliseconds / 1000) if timed else Frame(pixels)
            elapsed += milliseconds


def _seek_each(image: ImageFile.ImageFile) -> Iterator[None]:
    yield
    for index in count(1) if image.format in (*_ANIMATED, "TIFF") else ():
        try:
            image.seek(index)
        except EOFError:
            return
        except (SyntaxError, TypeError, IndexError, struct.error) as error:
            if not _is_auxiliary(image):  # Pillow has no mode for a mask
                raise ValueError(f"it is damaged at its image number {index + 1}") from error
        if not _is_auxiliary(image):
            yield


def _is_auxiliary(image: ImageFile.ImageFile) -> bool:
    """A TIFF's thumbnail, overview or mask, as aerial images have them."""
    return bool(getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK)
