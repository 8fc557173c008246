"""Small videos and animations, whose frames can be told apart."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

RED, GREEN = (200, 40, 40), (40, 200, 40)


def scene(number, size=(48, 64)):
    """Red at the top left, green at the top right, and below two greys that count the frame, in base 7."""
    pixels = np.full((*size, 3), 40 + 30 * (number % 7), np.uint8)
    pixels[:, size[1] // 2 :] = 40 + 30 * (number // 7 % 7)
    pixels[: size[0] // 2, : size[1] // 2], pixels[: size[0] // 2, size[1] // 2 :] = RED, GREEN
    return pixels


def number_of(image):
    units, sevens = (round((part.float().mean().item() - 40) / 30) for part in (image[:, -8:, :8], image[:, -8:, -8:]))
    return 7 * sevens + units


class Pipe:
    """A file in which a writer cannot go back to fill in the header."""

    def __init__(self, path):
        self.name = str(path)

    def write(self, content):
        with open(self.name, "ab") as file:
            return file.write(content)


def video(path, count=12, *, codec="libx264", size=(48, 64), times=None, sound=None, set_up=None, **options):
    """At 25 FPS unless `times` are given. `sound` is a codec, a rate, and the time at which a tone sets in."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixel_format, convert = options.pop("pix_fmt", "yuv420p"), options.pop("convert", {})
    with av.open(Pipe(path) if options.pop("piped", False) else f"file:{path}", "w", container_options=options) as file:
        stream = file.add_stream(codec, 25, height=size[0], width=size[1], pix_fmt=pixel_format, bit_rate=2_000_000)
        unit = stream.codec_context.time_base = Fraction(1, 1000 if times else 25)
        stream.thread_count = 1
        if set_up:
            set_up(stream)
        track = file.add_stream(sound[0], sound[1], layout="mono") if sound else None
        for number, time in enumerate(times or [Fraction(number, 25) for number in range(count)]):
            frame = av.VideoFrame.from_ndarray(scene(number, size)).reformat(format=pixel_format, **convert)
            frame.pts, frame.time_base = round(time / unit), unit
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if track:
            seconds = np.arange(sound[1] * count // 25) / sound[1]
            tone = av.AudioFrame.from_ndarray(
                np.float32([np.sin(seconds * 3000) * (seconds > sound[2]) / 2]), "flt", "mono"
            )
            tone.sample_rate, tone.pts = sound[1], 0
            file.mux(track.encode(tone) + track.encode())
    return path


def animation(path, count=4, **options):
    first, *rest = (Image.fromarray(scene(number)) for number in range(count))
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def cut(path, share=0.7):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path
