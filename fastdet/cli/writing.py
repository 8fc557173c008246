"""Writes a command's pictures and videos, and the loop of the commands that turn each image into another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import ReadableImages, raise_on
from fastdet.cli.text import echo
from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor

    from fastdet.cli.video_writer import VideoWriter
    from fastdet.data.video import Frame


class Pictures:
    """Pictures in the folder `out`. One that cannot be written joins `problems`, and does not stop the rest.

    They are marked, so that no later command takes them for inputs. Copies that stand for their images, such as fogged
    ones, may become a data set, and so are marked only inside the folders that they are `copies_of`.
    """

    def __init__(self, out: Path, problems: list[str], copies_of: Sequence[Path] = ()) -> None:
        from fastdet.outputs import OutputNames

        self.written, self._names, self.problems = 0, OutputNames(out), problems
        self._marks = not copies_of or any(out.resolve().is_relative_to(source.resolve()) for source in copies_of)
        self._renamed: list[str] = []

    def write(self, picture: "Tensor", named_like: Path) -> None:
        from fastdet.data import write_image

        path = self._names.next_for(named_like)
        try:
            write_image(picture, path)
        except FastdetError as error:
            self.problems.append(str(error))
            return
        self.written += 1
        self._note(path, named_like)

    def start_video(self, first: "Frame", clip: Path) -> "VideoWriter":
        from fastdet.data.video import is_video, require_pyav

        require_pyav(clip.with_suffix(".mp4"))
        from fastdet.cli.video_writer import VideoWriter

        writer = VideoWriter(self._names.next_for(clip, ".mp4"), first, sound_of=clip if is_video(clip) else None)
        self._note(writer.path, clip)
        return writer

    def _note(self, path: Path, named_like: Path) -> None:
        from fastdet.outputs import mark_as_output

        try:
            if self._marks:
                mark_as_output(path, finished=path.suffix != ".mp4")
        except OSError as error:
            self.problems.append(f"cannot mark {path} as an output: {error.strerror}")
        if path.stem != named_like.stem:
            self._renamed.append(f"{named_like.name} as {path.name}")

    def say_renamed(self) -> None:
        from fastdet.data.classes import listing

        if self._renamed:
            echo(f"{len(self._renamed):,} names were taken, and those files stay. Wrote {listing(self._renamed)}")


class ClipPictures:
    """The frames of `clip` as one video, or a TIFF's pages as a picture each. A failure ends only the video."""

    def __init__(self, pictures: Pictures, clip: Path) -> None:
        self._pictures, self._clip, self._failed = pictures, clip, False
        self._writer: VideoWriter | None = None

    @property
    def video(self) -> Path | None:
        return self._writer.path if self._writer and not self._failed else None

    def write(self, number: int, frame: "Frame") -> None:
        if frame.time is None:
            self._pictures.write(frame.image, self._clip.with_stem(f"{self._clip.stem}-{number:04}"))
        elif not self._failed:
            with self._noting_failure():
                self._writer = self._writer or self._pictures.start_video(frame, self._clip)
                self._writer.write(frame)

    def close(self) -> None:
        if self._writer:
            with self._noting_failure():
                self._writer.close()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except FastdetError as error:
            if not self._failed:
                self._pictures.problems.append(str(error))
            self._failed = True


def rewrite_images(
    sources: Sequence[Path], images: Sequence[Path], out: Path, change: Callable[["Tensor", Path], "Tensor"]
) -> None:
    """Writes each changed image to `out`. One that cannot be read does not stop the rest, but fails the command."""
    problems = list[str]()
    reader, pictures = ReadableImages(images, problems), Pictures(out, problems, sources)
    with ProgressBar() as bar:
        bar.start("Image", len(images))
        for image in reader:
            pictures.write(change(image, reader.paths[-1]), reader.paths[-1])
            bar.update(len(reader.paths))
    echo(f"Wrote {pictures.written:,} of {len(images):,} images to {out}")
    pictures.say_renamed()
    raise_on(problems)
