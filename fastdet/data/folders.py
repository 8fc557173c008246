"""Finding files as people really arrange them: in any letter case, and near where an annotation says they are."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.errors import FastdetError

_SPLIT = re.compile(r"(trainval|train|val|test)(?:ing|idation|id)?[-_ ]?\d*")
_IMAGE_FOLDERS = ("JPEGImages", "images", "image", "imgs", "img", "data")
_SAMPLE = 200  # names that decide which folder holds a set's images


def split_kind(name: str) -> str | None:
    """`val` for `val`, `Valid`, `validation` or `val2017`, and so on; None for a name that is no usual split's."""
    match = _SPLIT.fullmatch(name.lower())
    return match[1] if match else None


def fold(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def parts(name: str) -> list[str]:
    """The steps of a path that may have been written on another system."""
    return [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")]


def image_stem(name: str) -> str:
    """The name without its suffix, if that is an image's. Stems may themselves hold dots."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


def _is_visible(entry: os.DirEntry[str]) -> bool:
    """Not hidden, and not a pipe or a device, which would block. A broken link stays, to be reported as missing."""
    hidden = entry.name.startswith(".") or entry.name == "__MACOSX"
    return not hidden and (entry.is_file() or entry.is_dir() or entry.is_symlink())


class _Listing:
    def __init__(self, folder: Path) -> None:
        try:
            with os.scandir(folder) as scan:
                entries = sorted((entry.name, entry.is_dir()) for entry in scan if _is_visible(entry))
        except (OSError, ValueError):
            entries = []
        self.folders = [name for name, is_folder in entries if is_folder]
        self.files = [name for name, is_folder in entries if not is_folder]
        self.exact = {name for name, _ in entries}
        self.folded = {fold(name): name for name, _ in entries}
        self.images: dict[str, list[str]] = defaultdict(list)
        for name in self.files:
            if (stem := image_stem(name)) != name:
                self.images[fold(stem)].append(name)


class Folders:
    """A view of the file system that lists each folder once, and skips hidden files such as macOS's `._` twins."""

    def __init__(self, image_folder: Path | None = None) -> None:
        if image_folder and not image_folder.is_dir():
            raise FastdetError(f"{image_folder}: no such folder of images")
        self.image_folder = image_folder
        self._listings: dict[Path, _Listing] = {}

    def _list(self, folder: Path) -> _Listing:
        if folder not in self._listings:
            self._listings[folder] = _Listing(folder)
        return self._listings[folder]

    def child(self, folder: Path | None, *names: str) -> Path | None:
        """`folder/names...` if it exists, in any letter case."""
        for name in names:
            if folder is None:
                break
            listing = self._list(folder)
            found = name if name in listing.exact or name == ".." else listing.folded.get(fold(name))
            folder = folder / found if found else None
        return folder

    def first(self, folder: Path, names: Iterable[str]) -> Path | None:
        """The first of `names` that `folder` holds."""
        return next(filter(None, (self.child(folder, name) for name in names)), None)

    def subfolders(self, folder: Path) -> list[Path]:
        return [folder / name for name in self._list(folder).folders]

    def split_folders(self, folder: Path) -> list[Path]:
        return [path for path in self.subfolders(folder) if split_kind(path.name)]

    def files(self, folder: Path, suffixes: Collection[str], depth: int = 0) -> list[Path]:
        """Files with one of the lower-case suffixes, in order of name, down to `depth` folders below."""
        found = [folder / name for name in self._list(folder).files if os.path.splitext(name)[1].lower() in suffixes]
        for subfolder in self.subfolders(folder) if depth else ():
            found += self.files(subfolder, suffixes, depth - 1)
        return found

    def find_image(self, folder: Path, name: str, preferred: str = "") -> Path | None:
        """The image that an annotation calls `name`. Leading folders may be stale, and the suffix wrong or absent."""
        *steps, last = parts(name) or [""]
        for start in range(len(steps) + 1):
            if (home := self.child(folder, *steps[start:])) is None:
                continue
            listing = self._list(home)
            twins = listing.images.get(fold(image_stem(last)), [])
            exact = [twin for twin in twins if twin == last] or [twin for twin in twins if image_stem(twin) == last]
            twins = exact or twins
            if len(twins) > 1:
                named = [twin for twin in twins if fold(twin) in (fold(last), fold(preferred))]
                if len(named) != 1:
                    raise FastdetError(f"{home}: both {twins[0]} and {twins[1]} could be the image {name!r}")
                twins = named
            if twins or last in listing.exact:
                return home / (twins[0] if twins else last)
        return None

    def image_home(self, near: Path, names: Sequence[str], hints: Sequence[str] = ()) -> Path:
        """The folder of the images called `names`, annotated in the folder `near`. `hints` are likely subfolders."""
        sample = names[:: len(names) // _SAMPLE + 1]
        candidates = list(dict.fromkeys(filter(None, self._image_homes(near, hints))))
        # Ties go to the first, and so to the split's own folder: splits often reuse file names.
        hits = {folder: sum(self.has_image(folder, name) for name in sample) for folder in candidates}
        if any(hits.values()):
            return max(candidates, key=hits.__getitem__)
        return next((folder for folder in candidates if folder != near and folder not in near.parents), candidates[0])

    def has_image(self, folder: Path, name: str) -> bool:
        try:
            return self.find_image(folder, name) is not None
        except FastdetError:  # it has two
            return True

    def _image_homes(self, near: Path, hints: Sequence[str]) -> Iterator[Path | None]:
        roots = [self.image_folder] if self.image_folder else [near, *near.parents[:3]]
        for root in roots:
            for hint in hints:
                yield from (self.child(root, images, *parts(hint)) for images in _IMAGE_FOLDERS)
                yield from (self.child(root, *parts(hint), images) for images in _IMAGE_FOLDERS)
                yield self.child(root, *parts(hint))
            if root in roots[:2]:  # further up, a bare "images" is likely to be another set's
                yield from (self.child(root, images) for images in _IMAGE_FOLDERS)
                yield root
