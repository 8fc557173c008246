"""A video's sound, carried into another file as stereo AAC, which every player takes."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from fastdet.data.video.opening import open_video, start_of

_RATE = 48_000
_GAP = _RATE // 10  # timestamps jitter by less; a longer gap is kept
_LONGEST_GAP, _SILENCE = 3600 * _RATE, 4096  # FFmpeg aborts the process where two packets are 2³¹ samples apart


class Sound:
    """Adds a stream to `output` if `source` has sound. It reads the file for itself, and so holds none back."""

    def __init__(self, source: Path, output: OutputContainer) -> None:
        self._output, self._pieces = output, _pieces(source)
        self._next = next(self._pieces, None)
        self._stream = None if self._next is None else output.add_stream("aac", _RATE, {"aac_coder": "fast"})

    def copy_until(self, time: float) -> None:
        while self._stream and self._next is not None and (self._next.pts or 0) < time * _RATE:
            self._output.mux(self._stream.encode(self._next))
            self._next = next(self._pieces, None)

    def finish(self) -> None:
        if self._stream:
            self._output.mux(self._stream.encode(None))


def _pieces(source: Path) -> Iterator[av.AudioFrame]:
    """In one format, timed from the video's start, and never overlapping."""
    resampler = cache(lambda *kind: av.AudioResampler("fltp", "stereo", _RATE))  # a broadcast changes its format
    position = 0
    for time, frame in _decoded(source):
        if time is not None and round(time * _RATE) > position + _GAP:
            yield from map(_silence, range(position + _LONGEST_GAP, round(time * _RATE) - _SILENCE, _LONGEST_GAP))
            position = round(time * _RATE)
        frame.pts = None
        for piece in resampler(frame.format.name, frame.layout.name, frame.sample_rate).resample(frame):
            piece.pts, piece.time_base = position, Fraction(1, _RATE)
            position += piece.samples
            yield piece


def _silence(position: int) -> av.AudioFrame:
    piece = av.AudioFrame.from_ndarray(np.zeros((2, _SILENCE), np.float32), "fltp", "stereo")
    piece.sample_rate, piece.pts, piece.time_base = _RATE, position, Fraction(1, _RATE)
    return piece


def _decoded(source: Path) -> Iterator[tuple[float | None, av.AudioFrame]]:
    """The first track, without what precedes the video or is damaged."""
    with open_video(source) as (container, video), suppress(av.FFmpegError):
        tracks, start, begun = (
            [track for track in container.streams.audio if track.codec_context],
            start_of(video),
            False,
        )
        for packet in container.demux(tracks[0]) if tracks else ():
            with suppress(av.FFmpegError):
                for frame in tracks[0].decode(packet):
                    time = None if frame.time is None else frame.time - start
                    if begun := begun or time is None or time + frame.samples / frame.sample_rate > 0:
                        yield time, frame
