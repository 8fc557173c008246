"""Reads a command's images, so that one bad file does not cost the results of the others."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor

    from fastdet.data.images import PixelRange


def input_images(sources: Sequence[Path], out: Path) -> list[Path]:
    """The images to work on. Says which other files in their folders are passed over."""
    from fastdet.data.classes import listing
    from fastdet.data.paths import survey

    found = survey(sources, out)
    for files, what in ((found.outputs, "earlier output"), (found.others, "no kind of image that fastdet reads")):
        if files:
            typer.echo(f"Passing over {len(files):,} files that are {what}: {listing(files, 5)}", err=True)
    return found.images


class ReadableImages:
    """Yields each image that can be read. `paths` grows with the files of those yielded so far."""

    def __init__(self, candidates: Sequence[Path], pixel_range: "PixelRange" = "used") -> None:
        self.paths: list[Path] = []
        self.problems: list[str] = []
        self._candidates, self._pixel_range = candidates, pixel_range

    def __iter__(self) -> Iterator["Tensor"]:
        from fastdet.data import read_image

        for path in self._candidates:
            try:
                image = read_image(path, self._pixel_range)
            except FastdetError as error:
                self.problems.append(str(error))
            else:
                self.paths.append(path)
                yield image

    def raise_on_problems(self) -> None:
        if self.problems:
            raise FastdetError("\n".join(self.problems))
