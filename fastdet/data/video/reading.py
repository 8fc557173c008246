"""Decoding a video into frames as a player shows them."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from torch import Tensor

from fastdet.data.video.frame import Frame
from fastdet.data.video.opening import open_video, start_of
from fastdet.errors import FastdetError

_HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)
_WHOLE_FILES = {"mov", "matroska", "avi"}  # the others may be cut and joined at will, and their length is an estimate
_MAY_END_EARLY = 0.25  # seconds


def read_video(path: Path) -> Iterator[Frame]:
    with open_video(path) as (container, stream):
        decoder, clock, shown, frames = _Decoder(container, stream), _Clock(container, stream), None, 0
        for frame in decoder:
            shown = shown or _Display(frame, stream)
            try:
                image = shown.image(frame)
            except av.FFmpegError as error:
                raise FastdetError(f"{path}: cannot convert frame {frames:,} to RGB: {error.strerror}") from error
            yield Frame(image, *clock.timing(frame))
            frames += 1
    if not frames:
        raise FastdetError(f"{path}: no frame of the video can be decoded")
    if decoder.damaged_at is not None:
        where = f"near frame {decoder.damaged_at:,}"
        raise FastdetError(f"{path}: the video is damaged or cut short {where}; {frames:,} frames could be read")


def stated_frames(path: Path) -> int | None:
    with open_video(path) as (container, stream):
        return stream.frames or round((container.duration or 0) / av.time_base * (stream.guessed_rate or 0)) or None


class _Decoder:
    """Yields every frame that can be decoded. `damaged_at` is how many came before the first sign of damage."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.damaged_at: int | None = None
        self._container, self._stream, self._frames = container, stream, 0
        self._format = container.format.name.split(",")[0]
        stream.thread_type = "AUTO"

    def __iter__(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                self._note_damage()
                continue
            for frame in frames:
                if frame.is_corrupt:
                    self._note_damage()
                self._frames += 1
                yield frame

    def _packets(self) -> Iterator[av.Packet | None]:
        """From the first key frame, as a recording may begin between two. None at the end drains the decoder."""
        started, packets, end, whole = False, 0, 0.0, True
        try:
            for packet in self._container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.is_corrupt and self._format in _WHOLE_FILES:
                    self._note_damage()
                if packet.stream is self._stream:
                    packets += stamp is not None
                    if packet.size and (started := started or packet.is_keyframe):
                        yield packet
        except av.FFmpegError:
            whole = False
        yield None
        if not whole or self._ended_early(packets, end):
            self._note_damage()

    def _ended_early(self, packets: int, end: float) -> bool:
        if self._format == "mov":
            return packets < len(self._stream.index_entries)
        return self._format in _WHOLE_FILES and end < (self._container.duration or 0) / av.time_base - _MAY_END_EARLY

    def _note_damage(self) -> None:
        if self.damaged_at is None:
            self.damaged_at = self._frames


class _Clock:
    """Times that never run backwards, from timestamps that may be missing, or begin again in joined recordings."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self._unit, self._step = float(stream.time_base or 0), 1 / float(stream.guessed_rate or 25)
        self._by_decoding = container.format.name == "avi"  # which stores no times of display
        self._origin = None if self._by_decoding else start_of(stream)
        self._last = self._next = 0.0

    def timing(self, frame: av.VideoFrame) -> tuple[float, float]:
        """Its time and duration."""
        stamp, time = frame.dts if self._by_decoding else frame.pts, self._next
        if stamp is not None:
            if self._origin is None or stamp * self._unit - self._origin < self._last - self._step:
                self._origin = stamp * self._unit - self._next
            time = max(self._last, stamp * self._unit - self._origin)
        duration = frame.duration * self._unit if frame.duration > 0 else self._step
        self._last, self._next = time, time + duration
        return round(time, 6), duration


class _Display:
    """Does to a frame what the file asks of a player. `first` carries the rotation."""

    def __init__(self, first: av.VideoFrame, stream: av.VideoStream) -> None:
        self._reformatter, self._aspect = VideoReformatter(), float(stream.sample_aspect_ratio or 1)
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._sideways = abs(b) > abs(a)  # it maps (x, y) to (ax + cy, bx + dy)
        self._steps = [-1 if factor < 0 else 1 for factor in ((b, c) if self._sideways else (d, a))]

    def image(self, frame: av.VideoFrame) -> Tensor:
        size = round(frame.width * max(self._aspect, 1)), round(frame.height / min(self._aspect, 1))
        trc, primaries = (ColorTrc.BT709, ColorPrimaries.BT709) if frame.color_trc in _HDR else (None, None)
        rgb = self._reformatter.reformat(frame, *size, "rgb24", dst_color_trc=trc, dst_color_primaries=primaries)
        pixels = rgb.to_ndarray().view("V3")  # NumPy turns whole pixels twice as fast as their bytes
        pixels = (pixels.swapaxes(0, 1) if self._sideways else pixels)[:: self._steps[0], :: self._steps[1]]
        return torch.from_numpy(np.ascontiguousarray(pixels).view(np.uint8)).permute(2, 0, 1)
