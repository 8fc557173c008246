"""Opening a video's file, and nothing that its name or its content points to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from fastdet.errors import FastdetError

# FFmpeg goes by content, so a playlist named clip.mp4 would have it open other files and addresses.
_CONTAINERS = (
    "mov,matroska,avi,asf,flv,ogg,mxf,mpegts,mpeg,mpegvideo,dv,dhav,yuv4mpegpipe,mjpeg,jpeg_pipe,h264,hevc,m4v"
)


def local(path: Path) -> str:
    """Or FFmpeg would take the start of `12:30.mp4` for a protocol."""
    return f"file:{path.absolute()}"


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """The file, and its main video stream."""
    if not path.is_file():
        raise FastdetError(f"{path}: the video is missing")
    allowed = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
    try:
        container = av.open(local(path), container_options=allowed, metadata_errors="replace")
    except av.FFmpegError as error:
        cause = (
            error.strerror if isinstance(error, OSError) else "not a video, or one that was cut off before its index"
        )
        raise FastdetError(f"{path}: {cause}") from error
    with container:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise FastdetError(f"{path}: the file holds no video")
        if not (streams := [stream for stream in streams if stream.codec_context]):
            raise FastdetError(f"{path}: PyAV has no decoder for its video")
        yield container, max(streams, key=lambda stream: stream.width * stream.height)


def start_of(stream: av.VideoStream) -> float:
    """The timestamp, in seconds, from which a clip's time counts."""
    return float((stream.start_time or 0) * (stream.time_base or 0))
