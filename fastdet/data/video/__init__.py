"""Clips: videos, animations and TIFFs of several pages. PyAV is imported only for a video."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from fastdet.data.video.frame import Frame
from fastdet.data.video.pages import has_pages, read_pages
from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf"}
    | {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".dv", ".dav", ".y4m", ".mjpeg", ".mjpg"}
    | {".h264", ".264", ".h265", ".265", ".hevc"}
)


def read_frames(path: str | Path, pixel_range: PixelRange | None = None) -> Iterator[Frame]:
    """Each frame of a video, an animation or a TIFF, decoded as it is asked for. A photograph has one.

    Of a damaged file it yields all that can be read, and then raises `FastdetError`.

    Args:
        path: A local file.
        pixel_range: As for `read_image`.
    """
    if not is_video(Path(path)):
        return read_pages(Path(path), pixel_range)
    require_pyav(Path(path))
    from fastdet.data.video.reading import read_video

    return read_video(Path(path), pixel_range)


def require_pyav(path: Path) -> None:
    if find_spec("av") is None:
        raise FastdetError(f"{path}: videos need PyAV, which the extra `video` installs: pip install 'fastdet[video]'")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_clip(path: Path) -> bool:
    return is_video(path) or has_pages(path)
