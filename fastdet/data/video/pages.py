"""The frames of an image file: those of an animation, or a TIFF's pages."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import ImageSequence

from fastdet.data.images import open_pages, values_of
from fastdet.data.video.frame import Frame
from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange, contiguous, to_image

# Not MPO or HEIF, whose further images are a photograph's depth, gain map or other eye.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_SUFFIXES = (".gif", ".png", ".webp", ".avif", ".tif", ".tiff")


def has_pages(path: Path) -> bool:
    """Whether the file holds more than one frame, even if the second is damaged."""
    if path.suffix.lower() not in _SUFFIXES:
        return False
    found = 0
    try:
        with open_pages(path) as pages:
            for _ in islice(_frames(pages), 2):
                found += 1
    except FastdetError:
        return found > 0
    return found > 1


def read_pages(path: Path, pixel_range: PixelRange | None) -> Iterator[Frame]:
    with open_pages(path) as pages:
        elapsed = 0.0
        for page in _frames(pages):
            image = contiguous(to_image(values_of(page, path), pixel_range))
            if _is_animation(page):
                stated = page.info.get("duration", 0)
                milliseconds = stated if stated > 10 else 100  # as browsers play it
                yield Frame(image, elapsed / 1000, milliseconds / 1000)
                elapsed += milliseconds
            else:
                yield Frame(image)


def _frames(pages: Iterator[Any]) -> Iterator[Any]:
    for page in pages:
        yield from ImageSequence.Iterator(page) if _is_animation(page) else [page]


def _is_animation(page: Any) -> bool:
    return getattr(page, "format", None) in _ANIMATED and getattr(page, "is_animated", False)
