"""Writes a command's pictures, and the loop of the commands that turn each image into another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import ReadableImages
from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor


class Pictures:
    """Pictures in the folder `out`. One that cannot be written joins `problems`, and does not stop the rest."""

    def __init__(self, sources: Sequence[Path], out: Path, problems: list[str]) -> None:
        from fastdet.data.paths import OutputNames

        self.written, self._names, self._problems = 0, OutputNames(out), problems
        self._among_inputs = any(out.resolve().is_relative_to(source.resolve()) for source in sources)
        self._renamed: list[str] = []

    def write(self, picture: "Tensor", named_like: Path) -> None:
        from fastdet.data import write_image
        from fastdet.data.paths import mark_as_output

        path = self._names.next_for(named_like)
        try:
            write_image(picture, path)
        except FastdetError as error:
            self._problems.append(str(error))
            return
        self.written += 1
        if self._among_inputs:
            mark_as_output(path)
        if path.stem != named_like.stem:
            self._renamed.append(f"{named_like.name} as {path.name}")

    def say_renamed(self) -> None:
        from fastdet.data.classes import listing

        if self._renamed:
            typer.echo(f"{len(self._renamed):,} names were taken, and those files stay. Wrote {listing(self._renamed)}")


def rewrite_images(
    sources: Sequence[Path], images: Sequence[Path], out: Path, change: Callable[["Tensor", Path], "Tensor"]
) -> None:
    """Writes each changed image to `out`. One that cannot be read does not stop the rest, but fails the command."""
    reader = ReadableImages(images)
    pictures = Pictures(sources, out, reader.problems)
    with ProgressBar() as bar:
        bar.start("Image", len(images))
        for image in reader:
            pictures.write(change(image, reader.paths[-1]), reader.paths[-1])
            bar.update(len(reader.paths))
    typer.echo(f"Wrote {pictures.written:,} of {len(images):,} images to {out}")
    pictures.say_renamed()
    reader.raise_on_problems()
