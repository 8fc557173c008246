"""Encoding frames as H.264 in MP4, which phones, browsers and editors all play."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from fastdet.cli.sound import Sound
from fastdet.data.video.frame import Frame
from fastdet.data.video.opening import local, open_video
from fastdet.errors import FastdetError

_TICKS = 120_000  # per second, so that a frame lasts a whole number of ticks at every usual rate
_LONGEST_FRAME = 2**31 - 1  # the longest duration that an MP4 can store, in ticks
# In fragments of a second, so that it plays wherever the writing stops. Closing it makes it an ordinary MP4.
_MP4 = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000", "flush_packets": "1"}
# At 1080p a frame takes 8 ms of a core, against 15 with superfast and 18 with veryfast.
_X264 = {"preset": "ultrafast", "crf": "23"}
_BT709 = 1  # as a stream's colour matrix


class VideoWriter:
    """A new file of the size of `first`, with the sound of the video `sound_of`. It never replaces a file."""

    def __init__(self, path: Path, first: Frame, sound_of: Path | None = None) -> None:
        self.path, self._reformatter, self._tick = path, VideoReformatter(), -1
        height, width = (side + side % 2 for side in first.image.shape[1:])
        rate, self._ticks = Fraction(max(1, 1 / first.duration)).limit_denominator(1001), _ticks_for(sound_of)
        if "libx264" not in av.codecs_available:
            raise FastdetError(f"cannot write {path}: this PyAV has no libx264 encoder. Its wheel on PyPI has one")
        with self._naming_the_file():
            path.touch(exist_ok=False)
            options = _MP4 | {"video_track_timescale": str(self._ticks)}
            self._file = av.open(local(path), "w", "mp4", container_options=options)
            stream = self._stream = self._file.add_stream("libx264", rate, _X264, width=width, height=height)
            stream.time_base = stream.codec_context.time_base = Fraction(1, self._ticks)
            stream.thread_type = "AUTO"
            codec = stream.codec_context
            codec.colorspace, codec.color_range = _BT709, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
            self._sound = Sound(sound_of, self._file) if sound_of else None

    def write(self, frame: Frame) -> None:
        assert frame.time is not None
        if (tick := round(frame.time * self._ticks)) - self._tick > _LONGEST_FRAME:
            raise FastdetError(f"cannot write {self.path}: the gap before {frame.time:,.0f} s is too long for it")
        pixels = frame.image.permute(1, 2, 0).numpy()
        if any(odd := [side % 2 for side in pixels.shape[:2]]):  # players need even sides
            pixels = np.pad(pixels, [(0, odd[0]), (0, odd[1]), (0, 0)], "edge")
        with self._naming_the_file():
            picture = self._reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24"),
                self._stream.width,
                self._stream.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            picture.pts = self._tick = max(self._tick + 1, tick)
            picture.duration = max(1, round(frame.duration * self._ticks))
            picture.time_base = Fraction(1, self._ticks)
            self._file.mux(self._stream.encode(picture))
            if self._sound:
                self._sound.copy_until(frame.time + frame.duration)

    def close(self) -> None:
        with self._naming_the_file(), self._file:
            self._file.mux(self._stream.encode(None))
            if self._sound:
                self._sound.finish()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise FastdetError(f"cannot write {self.path}: {error.strerror}") from error


def _ticks_for(source: Path | None) -> int:
    """A clock slow enough that no gap between the source's frames can overflow a frame's duration."""
    if source is None:
        return _TICKS
    with open_video(source) as (container, _):
        seconds = 1 + (container.duration or 0) / av.time_base
    return next((ticks for ticks in (_TICKS, 30_000, 6000, 1000, 100) if ticks * seconds < _LONGEST_FRAME), 1)
