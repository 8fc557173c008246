"""The images that a command is given, and names for what it makes of them."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from fastdet.data.demo import DEMO, demo_folder
from fastdet.data.folders import Folders, fold
from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.errors import FastdetError

_DEPTH = 8
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png")


def list_images(sources: Iterable[str | Path]) -> list[Path]:
    """Each image once, from files, folders (with their subfolders), patterns, or `"demo"` for its test images."""
    images = [image for source in sources for image in _expand(source)]
    return list({os.path.abspath(image): image for image in images}.values())


def output_paths(images: Sequence[Path], folder: Path, suffix: str | None = None) -> list[Path]:
    """A new path in `folder` for each image: its own name, with a number added if that is taken.

    No path is an existing file's, and so none is an input's. Without `suffix`, formats other than JPEG become PNG.
    """
    taken = _names_in(folder)
    numbered: dict[str, Iterator[str]] = {}
    paths = []
    for image in images:
        ending = suffix or (image.suffix if image.suffix.lower() in _KEPT_SUFFIXES else ".png")
        candidates = numbered.setdefault(image.stem + ending, _numbered(image.stem, ending))
        name = next(name for name in candidates if fold(name) not in taken)
        taken.add(fold(name))
        paths.append(folder / name)
    return paths


def free_path(path: Path) -> Path:
    """`path`, or if that exists `name-2.suffix`, and so on."""
    return output_paths([path], path.parent, path.suffix)[0]


def _expand(source: str | Path) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir() or str(source) == DEMO:
        images = Folders().files(path, IMAGE_SUFFIXES, _DEPTH)
    else:  # Windows' shells leave patterns to the program
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
        images = [match for match in matches if match.suffix.lower() in IMAGE_SUFFIXES]
    if not images and str(source) == DEMO:
        return _expand(demo_folder() / "test")
    if not images:
        raise FastdetError(f"{source}: {'holds no images' if path.is_dir() else 'no such image or folder'}")
    return images


def _names_in(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise FastdetError(f"{folder} is a file; the output needs a folder")
    return {fold(name) for name in os.listdir(folder)} if folder.exists() else set()


def _numbered(stem: str, suffix: str) -> Iterator[str]:
    yield stem + suffix
    yield from (f"{stem}-{number}{suffix}" for number in count(2))
