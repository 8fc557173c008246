"""Decoding a video into frames as a player shows them."""

import struct
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from fastdet.data.images import turned
from fastdet.data.video.frame import Frame
from fastdet.data.video.opening import open_video, start_of
from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange, to_image

_HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)
_STATE_A_LENGTH = {"mov", "matroska", "avi", "asf", "flv", "mxf"}  # the others may be cut and joined at will
_UNKNOWN_FRAMES = 1 << 30  # in the header of an AVI that was written to a pipe
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MAY_END_EARLY, _BETWEEN_BLOCKS = 0.25, 256  # seconds, and bytes


def read_video(path: Path, pixel_range: PixelRange | None) -> Iterator[Frame]:
    with open_video(path) as (container, stream):
        decoder = _Decoder(container, stream, _stated_seconds(path, container, stream))
        clock, shown, frames = _Clock(container, stream), None, 0
        for frame in decoder:
            shown = shown or _Display(frame, stream)
            try:
                image = to_image(shown.values(frame), pixel_range)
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
        estimate = round((container.duration or 0) / av.time_base * (stream.guessed_rate or 0))
        return None if stream.frames == _UNKNOWN_FRAMES else stream.frames or estimate or None


def _stated_seconds(path: Path, container: InputContainer, stream: av.VideoStream) -> float:
    """The length that the header gives, or 0. FFmpeg's duration is often its own guess from the file's size."""
    if container.format.name == "avi":
        return float(stream.frames % _UNKNOWN_FRAMES * (stream.time_base or 0))
    if container.format.name == "asf":
        with path.open("rb") as file:
            properties = file.read(1 << 20).partition(_ASF_FILE_PROPERTIES)[2].ljust(76, b"\0")
        duration, preroll, flags = struct.unpack_from("<48xQ8xQI", properties)
        return 0 if flags & 1 else duration / 1e7 - preroll / 1e3  # the flag marks a broadcast
    rates = sum(getattr(each.codec_context, "bit_rate", 0) or 0 for each in container.streams)
    return 0 if container.bit_rate == rates else (container.duration or 0) / av.time_base


class _Decoder:
    """Yields every frame that can be decoded. `damaged_at` is how many came before the first sign of damage."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, seconds: float) -> None:
        self.damaged_at: int | None = None
        self._container, self._stream, self._seconds, self._frames = container, stream, seconds, 0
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
        started, packets, end, position, whole = False, 0, 0.0, 0, True
        try:
            for packet in self._container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    duration = (packet.duration or 0) * packet.time_base or 1 / (self._stream.guessed_rate or 1)
                    skipped = packets and (packet.pos or 0) - position > _BETWEEN_BLOCKS
                    if skipped and self._format == "matroska" and stamp * packet.time_base > end + _MAY_END_EARLY:
                        self._note_damage()  # FFmpeg has stepped over both bytes and time, to the next whole cluster
                    end = max(end, float(stamp * packet.time_base + duration))
                    position = max(position, packet.pos or 0) + packet.size
                if packet.is_corrupt and self._format in _STATE_A_LENGTH:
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
        return self._format in _STATE_A_LENGTH and end < self._seconds - _MAY_END_EARLY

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
        sideways = abs(b) > abs(a)  # it maps (x, y) to (ax + cy, bx + dy)
        self._turn = sideways, *(factor < 0 for factor in ((b, c) if sideways else (d, a)))

    def values(self, frame: av.VideoFrame) -> np.ndarray:
        size = round(frame.width * max(self._aspect, 1)), round(frame.height / min(self._aspect, 1))
        trc, primaries = (ColorTrc.BT709, ColorPrimaries.BT709) if frame.color_trc in _HDR else (None, None)
        kind = "rgb24" if trc else _decoded_format(frame.format)
        shown = self._reformatter.reformat(frame, *size, kind, dst_color_trc=trc, dst_color_primaries=primaries)
        return turned(np.atleast_3d(shown.to_ndarray()), *self._turn)


def _decoded_format(stored: av.VideoFormat) -> str:
    """Deep grey and RGB hold a sensor's values. YUV of up to 12 bits is a signal for a screen, with its own white."""
    bits, grey = stored.components[0].bits, len(stored.components) < 3
    if bits <= (8 if grey or stored.is_rgb else 12):
        return "rgb24"
    return ("grayf32le" if "f" in stored.name else "gray16le") if grey else "rgb48le"
