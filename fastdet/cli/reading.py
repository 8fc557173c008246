"""Reads a command's images, so that one bad file does not cost the results of the others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fastdet.cli.overlap import decoded_ahead
from fastdet.cli.text import echo
from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor

    from fastdet.inference.protocol import Configured


def input_images(sources: Sequence[Path], out: Path) -> list[Path]:
    """The images to work on, for a command that takes no clips."""
    from fastdet.data.classes import listing
    from fastdet.data.video.pages import has_pages

    images = _surveyed(sources, out, videos=False)
    if longer := list(filter(has_pages, images)):
        echo(f"Taking only the first frame of {len(longer):,} files: {listing(longer, 5)}", err=True)
    return images


def input_files(sources: Sequence[Path], out: Path) -> tuple[list[Path], list[Path]]:
    """The photographs and the clips to work on."""
    from fastdet.data.video import is_clip

    photos, clips = list[Path](), list[Path]()
    for path in _surveyed(sources, out, videos=True):
        (clips if is_clip(path) else photos).append(path)
    return photos, clips


def raise_on(problems: Sequence[str]) -> None:
    if problems:
        raise FastdetError("\n".join(problems))


def _surveyed(sources: Sequence[Path], out: Path, videos: bool) -> list[Path]:
    """Says which other files in the folders are passed over."""
    from fastdet.data.classes import listing
    from fastdet.data.paths import survey

    found = survey(sources, out, videos)
    for files, what in ((found.outputs, "earlier output"), (found.others, "no kind of image that fastdet reads")):
        if files:
            echo(f"Passing over {len(files):,} files that are {what}: {listing(files, 5)}", err=True)
    return found.images


class ReadableImages:
    """Yields each readable image, as any `model` sees it, and adds its file to `paths`. The others join `problems`."""

    def __init__(self, candidates: Sequence[Path], problems: list[str], model: "Configured | None" = None) -> None:
        self.paths: list[Path] = []
        self._candidates, self._problems, self._model = candidates, problems, model

    def __iter__(self) -> Iterator["Tensor"]:
        from fastdet.data.images import read_interleaved, read_size
        from fastdet.inference.inputs import as_tensor

        def pixels(path: Path) -> int:
            try:
                return math.prod(read_size(path))
            except FastdetError:
                return 0  # decoding reports it

        read = partial(as_tensor, self._model) if self._model else partial(read_interleaved, pixel_range="used")
        with closing(decoded_ahead(read, self._candidates, pixels)) as futures:
            for path, future in zip(self._candidates, futures, strict=True):
                try:
                    image = future.result()
                except FastdetError as error:
                    self._problems.append(str(error))
                else:
                    self.paths.append(path)
                    yield image
