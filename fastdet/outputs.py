"""The files that commands write. They never replace a file, and are marked so that no command reads them as input."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from PIL import Image
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.files import fold, naming

_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png")
_MARKS = ".fastdet-outputs"  # has a line for each file that a command wrote in its folder


class OutputNames:
    """New paths in a folder: an image's own name, with a number added if that is taken. None is an existing file's."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._taken = folder, _names_in(folder)
        self._numbered: dict[str, Iterator[str]] = {}

    def next_for(self, image: Path, suffix: str | None = None) -> Path:
        """Without `suffix`, formats other than JPEG become PNG."""
        ending = suffix or (image.suffix if image.suffix.lower() in _KEPT_SUFFIXES else ".png")
        if fold(name := image.stem + ending) in self._taken:
            numbered = self._numbered.setdefault(name, (f"{image.stem}-{number}{ending}" for number in count(2)))
            name = next(name for name in numbered if fold(name) not in self._taken)
        self._taken.add(fold(name))
        return self._folder / name


def output_paths(images: Sequence[Path], folder: Path, suffix: str | None = None) -> list[Path]:
    """A new path for each image: its own name, with a number added if that is taken. Nothing is written.

    Args:
        images: The inputs' files.
        folder: Where the outputs go.
        suffix: Such as `".png"`. Without it, formats other than JPEG become PNG.
    """
    names = OutputNames(folder)
    return [names.next_for(image, suffix) for image in images]


def free_path(path: Path) -> Path:
    """`path`, or if that exists `name-2.suffix`, and so on."""
    return output_paths([path], path.parent, path.suffix)[0]


def write_image(image: Tensor, path: Path) -> None:
    """Saves an image. It never replaces a file or leaves half of one.

    Args:
        image: uint8 `[3, H, W]`.
        path: The new file, whose suffix names the format.
    """
    encoded = io.BytesIO()
    picture = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    picture.save(encoded, Image.registered_extensions()[path.suffix.lower()], quality=95)
    created = False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            created = True
            file.write(encoded.getbuffer())
    except OSError as error:
        if created:
            path.unlink()
        raise FastdetError(f"cannot write {path}: {error.strerror}") from error


def mark_as_output(path: Path, finished: bool) -> None:
    """A `finished` file's size tells it from another that takes its name later. Any other may still grow."""
    with naming(marks := path.with_name(_MARKS)), marks.open("a") as file:
        print(_mark(path, finished), file=file)


def outputs_in(folder: Path, names: Sequence[str]) -> list[str]:
    """Those of the folder's files that are marked."""
    if not (folder / _MARKS).is_file():
        return []
    marks = set((folder / _MARKS).read_text("latin-1").splitlines())
    return [name for name in names if any(_mark(folder / name, finished) in marks for finished in (False, True))]


def _mark(path: Path, finished: bool) -> str:
    return json.dumps(path.name) + (f" {path.lstat().st_size}" if finished else "")


def _names_in(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise FastdetError(f"{folder} is a file; the output needs a folder")
    return {fold(name) for name in os.listdir(folder)} if folder.exists() else set()
