"""Reads a command's images, so that one bad file does not cost the results of the others."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor


class ReadableImages:
    """Yields each image that can be read. `paths` grows with the files of those yielded so far."""

    def __init__(self, candidates: Sequence[Path]) -> None:
        self.paths: list[Path] = []
        self._candidates = candidates
        self._problems: list[str] = []

    def __iter__(self) -> Iterator["Tensor"]:
        from fastdet.data import read_image

        for path in self._candidates:
            try:
                image = read_image(path)
            except FastdetError as error:
                self._problems.append(str(error))
            else:
                self.paths.append(path)
                yield image

    def raise_on_problems(self) -> None:
        if self._problems:
            raise FastdetError("\n".join(self._problems))
