"""The search for one data set's images and label files, through which every format's reader goes."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastdet.data.dataset import Note
from fastdet.data.finding.claims import Claim, require_no_conflict
from fastdet.data.finding.config_paths import resolve_entries
from fastdet.data.finding.repairs import best_repairs, by_folder, look_up
from fastdet.data.finding.steps import descend, generic_folders
from fastdet.data.folders import IMAGE_FOLDERS, Folders, holds_annotations, image_stem, parts
from fastdet.errors import FastdetError
from fastdet.files import fold

NOT_FOUND = "images not found; give their folder with --image-folder"

_EXPORTS = ("coco", "yolo", "voc", "cvat", "labelme", "kitti")  # one set in several formats shares its images


class Found(NamedTuple):
    """Where each name leads. One that was not found keeps a path that does not exist."""

    paths: list[Path]
    home: Path | None
    notes: list[Note]


class Finder(Folders):
    """Finds the files of the one data set at `path`."""

    def __init__(self, path: Path, image_folder: Path | None = None) -> None:
        if image_folder and not image_folder.is_dir():
            raise FastdetError(f"{image_folder}: no such folder of images")
        super().__init__()
        self.image_folder = image_folder
        start = path if path.is_dir() else path.parent
        self.root = next((up.parent for up in generic_folders(start)[::-1] if holds_annotations(up.name)), start)
        self.claims: list[Claim] = []

    def images(
        self,
        names: Sequence[str],
        near: Path,
        *,
        first: Sequence[Path] = (),
        hints: Sequence[str] = (),
        preferred: Sequence[str] = (),
    ) -> Found:
        """The images that annotations in the folder `near` call `names`, with or without their suffixes.

        Args:
            first: The folders that the format says the names start from.
            hints: Likely subfolders, such as the split's name.
            preferred: For each name, the file that it means if there is both a JPEG and a PNG.
        """
        scope = self.image_folder or self.root
        bases, first = ([scope], []) if self.image_folder else ([*self.mirrors(near), near], first)
        shared = [scope.parent] if scope.name.lower() in _EXPORTS and not self.image_folder else []
        ways = [way for hint in map(parts, hints) for name in IMAGE_FOLDERS for way in ((name, *hint), (*hint, name))]
        homes = self._existing([*bases, scope, *shared], [*ways, *map(parts, hints)])
        # Splits often reuse file names, so one that has a folder of images looks for bare names nowhere else.
        if not any(self.has_images(home) for home in homes) or any(len(parts(name)) > 1 for name in names[:1]):
            homes += self._existing([*bases, *shared], [*zip(IMAGE_FOLDERS), ()])
        return self._find(names, near, [*first, *homes], scope, hints, preferred)

    def labels(self, names: Sequence[str], near: Path, first: Sequence[Path], hints: Sequence[str]) -> Found:
        """As `images`, for annotation files that a list names."""
        return self._find(names, near, first, self.root, hints, ())

    def mirrors(self, near: Path) -> list[Path]:
        """The folders that stand to images as `near` does to annotations: `images/val` for `labels/val`."""
        found, below = [], list[str]()
        for folder in generic_folders(near):
            if holds_annotations(folder.name):
                found += [descend(self, folder.parent, (*images, *below)) for images in (*zip(IMAGE_FOLDERS), ())]
            else:
                below.insert(0, folder.name)
        return list(filter(None, found))

    def places(
        self, config: Path, start: str, entries: Sequence[str], fits: Callable[[Path], bool]
    ) -> tuple[dict[str, list[Path]], list[Note]]:
        """What each entry of a configuration, relative to `start`, could mean: one place, none, or several.

        `fits` says whether a place that a repair comes upon holds what is sought.
        """
        if not config.is_relative_to(self.root):  # it was met above the given path, and is the set's own
            self.root = config.parent
        return resolve_entries(self, self.root, config, start, entries, fits)

    def require_own(self, claims: Sequence[Claim], read_other_splits: Callable[[], None]) -> None:
        """Raises if a repair gave these claims an image that another claim, no less exact, calls something else."""
        if repaired := [claim for claim in claims if claim.kept < float("inf")]:
            read_other_splits()
        require_no_conflict(repaired, self.claims)

    def _find(
        self,
        names: Sequence[str],
        near: Path,
        homes: Sequence[Path],
        scope: Path,
        hints: Sequence[str],
        preferred: Sequence[str],
    ) -> Found:
        wanted, homes = by_folder(names), list(dict.fromkeys(homes))
        home, held = next(((home, held) for home in homes if (held := look_up(self, home, wanted))), (None, {}))
        notes, kept = [], float("inf")
        if home is None and names:
            options, kept = best_repairs(
                self, wanted, names, near, scope, hints, scope_is_given=scope == self.image_folder
            )
            if len(options) == 1:
                held = options[0]
                places = sorted(set(held.values()))
                home = Path(os.path.commonpath(places))
                notes.append(Note(f"paths such as {names[min(held)]!r} lead nowhere: read from {home}", near))
            else:
                tried = [next(iter(held.values())) for held in options] or homes
                reason = "Each of these could be it" if options else f"Looked for {names[0]!r} below {scope}, and in"
                notes += [Note(f"{NOT_FOUND}. {reason}", folder) for folder in tried]
        elif home and not home.is_relative_to(scope):
            notes.append(Note("images read from outside the annotations' folder", home))
        apart = (folder for folder in homes if folder.is_relative_to(scope) and not near.is_relative_to(folder))
        usual = home or (next(apart, near) if () in wanted else near)
        paths = self._paths(names, held, usual, preferred, notes)
        self.claims.append(Claim(near, names, paths, kept))
        return Found(paths, home, notes)

    def _paths(
        self, names: Sequence[str], held: Mapping[int, Path], home: Path, preferred: Sequence[str], notes: list[Note]
    ) -> list[Path]:
        """Each name's file. A missing one is replaced by a file with the same stem that no other name refers to."""
        lasts = [name.strip().replace("\\", "/").rpartition("/")[2] for name in names]
        paths, taken, files = [], None, {folder: set(self.listing(folder).files) for folder in set(held.values())}
        for position, last in enumerate(lasts):
            folder = held.get(position)
            if folder and last not in files[folder]:
                taken = taken or {(place, lasts[i]) for i, place in held.items()}
                free = [
                    file for file in self.listing(folder).stems[fold(image_stem(last))] if (folder, file) not in taken
                ]
                chosen = _choose_file(folder, last, free, preferred[position] if preferred else "")
                if chosen and last not in (chosen, image_stem(chosen)):
                    notes.append(Note("images read under another suffix or letter case", folder / chosen))
                last = chosen or last
            paths.append(folder / last if folder else _absent(home, names[position]))
        return paths

    def _existing(self, bases: Sequence[Path], ways: Sequence[Sequence[str]]) -> list[Path]:
        return list(filter(None, (descend(self, base, way) for base in bases for way in ways)))


def _choose_file(folder: Path, name: str, files: list[str], preferred: str) -> str | None:
    files = [file for file in files if image_stem(file) == name] or files
    if len(files) > 1 and len(named := [file for file in files if fold(file) in (fold(name), fold(preferred))]) != 1:
        raise FastdetError(f"{folder}: both {files[0]} and {files[1]} could be the image {name!r}")
    return named[0] if len(files) > 1 else next(iter(files), None)


def _absent(home: Path, name: str) -> Path:
    name = name.strip().replace("\\", "/")
    return home / (name if "." in name.rpartition("/")[2] else f"{name}.jpg")
