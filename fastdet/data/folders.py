"""The file system as people really fill it: names in any letter case, and folders named after what they hold."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.files import fold
from fastdet.outputs import outputs_in

IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "image_2", "data")

_SPLIT = re.compile(r"(trainval|train|val|test)(?:ing|idation|id)?[-_ ]?\d*")
_ANNOTATIONS = re.compile(
    r"(annotations?|annots?|anns?|labels?|xmls?)([-_](xml|2))?|.*bounding boxes|(det|box_track)_20"
)


def split_kind(name: str) -> str | None:
    """`val` for `val`, `Valid`, `validation` or `val2017`, and so on; None for a name that is no usual split's."""
    match = _SPLIT.fullmatch(name.lower())
    return match[1] if match else None


def split_word(*names: str) -> str | None:
    """The last word of the names that is a split's, such as `val2017` in `instances_val2017`."""
    return next(filter(split_kind, reversed(re.split(r"[_. -]", " ".join(names)))), None)


def holds_annotations(name: str) -> bool:
    return _ANNOTATIONS.fullmatch(name.lower()) is not None


def is_generic(name: str) -> bool:
    """Whether any data set might have a folder of this name. `night` and `camB` tell images apart."""
    return bool(name.lower() in (*IMAGE_FOLDERS, "100k", "..") or holds_annotations(name) or split_kind(name))


def parts(name: str) -> list[str]:
    """The steps of a path that may have been written on another system."""
    return [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")]


def image_stem(name: str) -> str:
    """The name without its suffix, if that is an image's. Stems may themselves hold dots."""
    stem, _, suffix = name.rpartition(".")
    return stem if stem and f".{suffix.lower()}" in IMAGE_SUFFIXES else name


class Listing:
    """One folder, without hidden files such as macOS's `._` files, and without pipes and devices, which would block.

    What fastdet wrote there is in `outputs`. If the folder has `only_outputs`, its pictures are in `files` too, since
    whoever names such a folder means them.
    """

    def __init__(self, folder: Path) -> None:
        self.folders, self.files, self.outputs, self.only_outputs = list[str](), list[str](), list[str](), False
        if not folder.is_dir() or not os.access(folder, os.R_OK):
            return
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            shown = entry.name[0] != "." and entry.name != "__MACOSX"
            if shown and (entry.is_file() or entry.is_dir() or entry.is_symlink()):  # a broken link is reported later
                (self.folders if entry.is_dir() else self.files).append(entry.name)
        self.outputs = outputs_in(folder, self.files)
        self.files = sorted(set(self.files) - set(self.outputs))
        self.only_outputs = bool(self.outputs) and all(image_stem(name) == name for name in self.files)
        self.files += [name for name in self.outputs if self.only_outputs and image_stem(name) != name]

    @cached_property
    def folded(self) -> dict[str, str]:
        """The folders by folded name."""
        return {fold(name): name for name in self.folders}

    @cached_property
    def stems(self) -> dict[str, list[str]]:
        """The files by folded name, images without their suffix."""
        stems = defaultdict(list)
        for name in self.files:
            stems[fold(image_stem(name))].append(name)
        return dict(stems)

    @cached_property
    def suffixes(self) -> list[str]:
        return [name[name.rfind(".") :].lower() for name in self.files]


class Folders:
    """A view of the file system that lists each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, Listing] = {}

    def listing(self, folder: Path) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = Listing(folder)
        return self._listings[folder]

    def child(self, folder: Path | None, *names: str) -> Path | None:
        """`folder/names...` if it exists, in any letter case."""
        for name in names:
            if folder is None or name == "..":
                folder = folder and folder.parent
            elif os.path.exists(folder / name):
                folder = folder / name
            else:
                listing = self.listing(folder)
                files = listing.stems.get(fold(image_stem(name)), ()) if "." in name else ()
                found = listing.folded.get(fold(name)) or next((f for f in files if fold(f) == fold(name)), None)
                folder = folder / found if found else None
        return folder

    def has_images(self, folder: Path) -> bool:
        return any(image_stem(name) != name for name in self.listing(folder).files)

    def subfolders(self, folder: Path) -> list[Path]:
        return [folder / name for name in self.listing(folder).folders]

    def walk(self, folder: Path, depth: int = -1, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """The folder and those below it, to any depth unless one is given. Links that lead back up are not followed."""
        real = folder.resolve()
        if not any(ancestor.is_relative_to(real) for ancestor in above):
            yield folder
            for subfolder in self.subfolders(folder) if depth else ():
                yield from self.walk(subfolder, depth - 1, (*above, real))

    def files(self, folder: Path, suffixes: Collection[str], depth: int = 0) -> list[Path]:
        """Files with one of the lower-case suffixes, in order of name, down to `depth` folders below; -1 is any."""
        found: dict[bool, list[Path]] = {False: [], True: []}
        for home in self.walk(folder, depth):
            listing = self.listing(home)
            for name, suffix in zip(listing.files, listing.suffixes, strict=True):
                if suffix in suffixes:
                    found[listing.only_outputs and suffix in IMAGE_SUFFIXES].append(home / name)
        return found[False] or found[True] * self.listing(folder).only_outputs
