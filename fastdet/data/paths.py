"""The images that a command is given."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fastdet.data.demo import DEMO, demo_folder
from fastdet.data.folders import Folders
from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.data.video import VIDEO_SUFFIXES
from fastdet.errors import FastdetError

_NEVER_PICTURES = (".txt", ".xml", ".json", ".yaml", ".yml", ".csv", ".md", ".db", ".ini", ".names", ".cache")


class Survey(NamedTuple):
    images: list[Path]
    outputs: list[Path]  # pictures that an earlier command made of them
    others: list[Path]  # files that may be pictures, in formats that cannot be read


def list_images(sources: Iterable[str | Path]) -> list[Path]:
    """Each image of `sources` once. They are files, folders (with their subfolders), or `"demo"` for its test set."""
    return survey(sources).images


def survey(sources: Iterable[str | Path], out: Path | None = None, videos: bool = False) -> Survey:
    """As `list_images`, for a command that writes to `out` and may take `videos`, with the files passed over."""
    found, suffixes = Survey([], [], []), IMAGE_SUFFIXES | VIDEO_SUFFIXES if videos else IMAGE_SUFFIXES
    for source in sources:
        path, before = Path(source).expanduser(), len(found.images)
        if path.is_file():
            found.images.append(path)
        else:
            _add_folder(found, path, out, suffixes)
        if len(found.images) == before and str(source) == DEMO:
            _add_folder(found, demo_folder() / "test", out, suffixes)
        if len(found.images) == before:
            empty, missing = ("images or videos", "image, video") if videos else ("images", "image")
            raise FastdetError(
                f"{source}: " + (f"holds no {empty}" if path.is_dir() else f"no such {missing} or folder")
            )
    return found._replace(images=list({os.path.abspath(image): image for image in found.images}.values()))


def _add_folder(found: Survey, top: Path, out: Path | None, suffixes: frozenset[str]) -> None:
    folders, out, before = Folders(), out and out.resolve(), len(found.images)
    for folder in folders.walk(top):
        listing = folders.listing(folder)
        in_out = out is not None and folder.resolve().is_relative_to(out) and not top.resolve().is_relative_to(out)
        for name, is_output in (dict.fromkeys(listing.files, in_out) | dict.fromkeys(listing.outputs, True)).items():
            if (file := folder / name).suffix.lower() in suffixes:
                (found.outputs if is_output else found.images).append(file)
            elif file.suffix.lower() not in _NEVER_PICTURES and not is_output:
                found.others.append(file)
    if len(found.images) == before and top.resolve() != out:  # whoever names a folder of outputs means them
        found.images.extend(file for file in found.outputs if file.parent == top)
        found.outputs[:] = [file for file in found.outputs if file.parent != top]
