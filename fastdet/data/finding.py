"""From the paths that annotations name to files on the disk. Readers parse, and leave all searching to this module.

1. A path means what its format says. If that exists, nothing else is tried.
2. Otherwise it is repaired only if exactly one folder inside the set's own fits, and the repair is noted.
3. A repair replaces the leading folders that all of a split's paths share, never one image's. It never gives a split
   the images that another split names differently.
4. Otherwise the files are missing, and a note lists what was tried.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fastdet.data.dataset import Note
from fastdet.data.folders import (
    IMAGE_FOLDERS,
    Folders,
    holds_annotations,
    image_stem,
    is_generic,
    parts,
    split_kind,
    split_word,
)
from fastdet.errors import FastdetError
from fastdet.files import fold

NOT_FOUND = "images not found; give their folder with --image-folder"

_REPAIR_DEPTH = 5
_FOREIGN = re.compile(r"/|\.\./|\w+:")  # absolute, leading outside, on a drive or on a server
_EXPORTS = ("coco", "yolo", "voc", "cvat", "labelme", "kitti")  # one set in several formats shares its images

Steps = tuple[str, ...]
_Wanted = Mapping[Steps, Mapping[str, list[int]]]  # by folder and folded stem, the positions of the names sought


class Found(NamedTuple):
    """Where each name leads. One that was not found keeps a path that does not exist."""

    paths: list[Path]
    home: Path | None
    notes: list[Note]


class Claim(NamedTuple):
    """The files that one split takes, what it calls them, and how many of their folders' names were as written."""

    near: Path
    names: Sequence[str]
    paths: Sequence[Path]
    kept: float = float("inf")

    def written(self) -> dict[Path, Steps]:
        pairs = zip(self.paths, self.names, strict=True)
        return {path: (fold(str(self.near)), *parts(fold(image_stem(name)))) for path, name in pairs}


class Finder(Folders):
    """Finds the files of the one data set at `path`."""

    def __init__(self, path: Path, image_folder: Path | None = None) -> None:
        if image_folder and not image_folder.is_dir():
            raise FastdetError(f"{image_folder}: no such folder of images")
        super().__init__()
        self.image_folder = image_folder
        start = path if path.is_dir() else path.parent
        self.root = next((up.parent for up in _generic_folders(start)[::-1] if holds_annotations(up.name)), start)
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
        for folder in _generic_folders(near):
            if holds_annotations(folder.name):
                found += [self._descend(folder.parent, (*images, *below)) for images in (*zip(IMAGE_FOLDERS), ())]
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
        base = _base(config, start, entries)
        found = {entry: [place] for entry in entries if (place := _as_written(base, entry))}
        written, settled = set(found), base if found else None
        for prefix, tails in _lost_groups(entries, written, None if base else start):
            options = self._anchors(prefix, tails, fits, settled)
            for entry in tails:
                found[entry] = list(dict.fromkeys(places[entry] for places in options.values() if entry in places))
            settled = settled or (next(iter(options)) if len(options) == 1 else None)
        repaired = [entry for entry in found if entry not in written and len(found[entry]) == 1]
        found |= {entry: [] for entry in repaired if any(_collide(entry, other, found) for other in found)}
        named = {entry: "/".join(filter(None, [start, entry])) for entry in repaired if found[entry]}
        return found, [Note(f"{name!r} does not exist: read as {found[e][0]}", config) for e, name in named.items()]

    def require_own(self, claims: Sequence[Claim], read_other_splits: Callable[[], None]) -> None:
        """Raises if a repair gave these claims an image that another claim, no less exact, calls something else."""
        if repaired := [claim for claim in claims if claim.kept < float("inf")]:
            read_other_splits()
        for claim in repaired:
            own = claim.written()
            for other in (other for other in self.claims if other is not claim and other.kept >= claim.kept):
                for path, name in other.written().items():
                    if own.get(path, name) != name and path.exists():
                        ours, theirs = (each.names[each.paths.index(path)] for each in (claim, other))
                        raise FastdetError(
                            f"{claim.near}: {ours!r} does not exist, and {path} is another split's {theirs!r};"
                            " correct the paths, or give the images' folder with --image-folder"
                        )

    def _find(
        self,
        names: Sequence[str],
        near: Path,
        homes: Sequence[Path],
        scope: Path,
        hints: Sequence[str],
        preferred: Sequence[str],
    ) -> Found:
        wanted, homes = _by_folder(names), list(dict.fromkeys(homes))
        home, held = next(((home, held) for home in homes if (held := self._held(home, wanted))), (None, {}))
        notes, kept = [], float("inf")
        if home is None and names:
            options, kept = self._repairs(wanted, names, near, scope, hints)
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
        """Each name's file in the folder that holds it. A twin with another suffix stands in if no name means that."""
        lasts = [name.strip().replace("\\", "/").rpartition("/")[2] for name in names]
        paths, taken, files = [], None, {folder: set(self.listing(folder).files) for folder in set(held.values())}
        for position, last in enumerate(lasts):
            folder = held.get(position)
            if folder and last not in files[folder]:
                taken = taken or {(place, lasts[i]) for i, place in held.items()}
                free = [
                    twin for twin in self.listing(folder).stems[fold(image_stem(last))] if (folder, twin) not in taken
                ]
                twin = _one_twin(folder, last, free, preferred[position] if preferred else "")
                if twin and last not in (twin, image_stem(twin)):
                    notes.append(Note("images read under another suffix or letter case", folder / twin))
                last = twin or last
            paths.append(folder / last if folder else _absent(home, names[position]))
        return paths

    def _held(self, home: Path, wanted: _Wanted) -> dict[int, Path]:
        """For each name that exists when started from `home`, the folder that it is in."""
        held = {}
        for steps, stems in wanted.items():
            if folder := Path(*steps) if steps[:1] == ("/",) else self.child(home, *steps):
                for stem in stems.keys() & self.listing(folder).stems.keys():
                    for position in stems[stem]:
                        held[position] = folder
        return held

    def _repairs(
        self, wanted: _Wanted, names: Sequence[str], near: Path, scope: Path, hints: Sequence[str]
    ) -> tuple[list[dict[int, Path]], int]:
        """The best ways to find most of the names by replacing the folders that they share, and how many those keep."""
        prefix = _shared_start(wanted)
        loose = scope == self.image_folder or all(_FOREIGN.match(name.replace("\\", "/")) for name in names)
        split = split_kind(split_word(*prefix[-2:]) or split_word(*hints) or "")
        attempts: list[_Wanted] = [{steps[len(prefix) :]: stems for steps, stems in wanted.items()}]
        together = {stem: positions for stems in wanted.values() for stem, positions in stems.items()}
        if loose and len(wanted) > 1 and len(together) == len(names):
            attempts.append({(): together})
        folders = {}
        for folder in self.walk(scope, _REPAIR_DEPTH):
            own = split_kind(split_word(*folder.relative_to(scope).parts) or "")
            is_output = folder != scope and self.listing(folder).only_outputs
            if not is_output and not (own and split and own not in split and split not in own):
                folders[folder] = (_shared_end(folder, prefix), own is not None and split is not None)
        for tails in attempts:
            heads = {fold(steps[0]) if steps else "" for steps in tails}
            likely = (f for f in folders if {"", ".."} & heads or heads & self.listing(f).folded.keys())
            fits = {
                f: held for f in likely if (loose or _may_replace(f, prefix, near)) and (held := self._held(f, tails))
            }
            joined = {position: folder for held in fits.values() for position, folder in held.items()}
            if len({folder.parent for folder in fits}) == 1 and len(joined) == sum(map(len, fits.values())):
                fits = {min(fits, key=folders.__getitem__): joined}  # one folder in parts, as DIOR's archives unpack
            if fits := {folder: held for folder, held in fits.items() if 2 * len(held) > len(names)}:
                best = max(map(folders.__getitem__, fits))
                return [held for folder, held in fits.items() if folders[folder] == best], best[0]
        return [], 0

    def _anchors(
        self, prefix: Steps, tails: Mapping[str, Steps], fits: Callable[[Path], bool], settled: Path | None
    ) -> dict[Path, dict[str, Path]]:
        """The best folders to stand for `prefix`, each with the places that it gives the entries."""
        options = {}
        for folder in self.walk(self.root, _REPAIR_DEPTH):
            kept = _shared_end(folder, prefix)
            renamed = folder != self.root and split_kind(folder.name) and not kept
            if renamed or (settled and not settled.is_relative_to(_above(folder, kept))):
                continue
            if places := {entry: place for entry, tail in tails.items() if (place := self._place(folder, tail, fits))}:
                options[folder] = places
        best = max((_shared_end(folder, prefix) for folder in options), default=0)
        return {folder: places for folder, places in options.items() if _shared_end(folder, prefix) == best}

    def _place(self, folder: Path, tail: Steps, fits: Callable[[Path], bool]) -> Path | None:
        places = (self._descend(folder, steps) for steps in _spellings(tail))
        return next((place for place in places if place and place.is_relative_to(self.root) and fits(place)), None)

    def _existing(self, bases: Sequence[Path], ways: Sequence[Sequence[str]]) -> list[Path]:
        return list(filter(None, (self._descend(base, way) for base in bases for way in ways)))

    def _descend(self, folder: Path | None, steps: Iterable[str]) -> Path | None:
        """As `child`, where `val` also finds `valid` or `val2017` if there is only one such folder."""
        for step in steps:
            if not (found := self.child(folder, step)) and folder and split_kind(step):
                alike = [other for other in self.subfolders(folder) if _same_split(step, other.name)]
                found = alike[0] if len(alike) == 1 else None
            folder = found
        return folder


def listed_id(line: str) -> str:
    """The id in a line of a split's list, which people also write as the path of the image or of its annotation."""
    steps = parts(line)
    marks = [i + 1 for i, step in enumerate(steps[:-1]) if step.lower() in IMAGE_FOLDERS or holds_annotations(step)]
    start = max(marks, default=-1 if _FOREIGN.match(line.replace("\\", "/")) else 0)
    return image_stem("/".join(steps[start:]))


def _by_folder(names: Sequence[str]) -> _Wanted:
    by_text: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, name in enumerate(names):
        folder, slash, last = name.strip().replace("\\", "/").rpartition("/")
        by_text[folder + slash][fold(image_stem(last))].append(position)
    wanted: dict[Steps, dict[str, list[int]]] = defaultdict(dict)
    for text, stems in by_text.items():
        known = wanted[(*["/"] * text.startswith("/"), *parts(text))]
        known |= {stem: known.get(stem, []) + positions for stem, positions in stems.items()} if known else stems
    return wanted


def _one_twin(folder: Path, name: str, twins: list[str], preferred: str) -> str | None:
    twins = [twin for twin in twins if image_stem(twin) == name] or twins
    if len(twins) > 1 and len(named := [twin for twin in twins if fold(twin) in (fold(name), fold(preferred))]) != 1:
        raise FastdetError(f"{folder}: both {twins[0]} and {twins[1]} could be the image {name!r}")
    return named[0] if len(twins) > 1 else next(iter(twins), None)


def _absent(home: Path, name: str) -> Path:
    name = name.strip().replace("\\", "/")
    return home / (name if "." in name.rpartition("/")[2] else f"{name}.jpg")


def _generic_folders(folder: Path) -> list[Path]:
    """The folder and its parents, for as long as their names are generic."""
    return list(takewhile(lambda up: is_generic(up.name) and up.name != "data", [folder, *folder.parents]))


def _same_split(first: str, second: str) -> bool:
    years = {re.sub(r"\D", "", name) for name in (first, second)} - {""}
    return split_kind(first) == split_kind(second) and len(years) < 2


def _shared_start(paths: Iterable[Steps]) -> Steps:
    return tuple(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False)))


def _shared_end(folder: Path, prefix: Steps) -> int:
    return len(_shared_start(tuple(map(fold, reversed(path))) for path in (folder.parts, prefix)))


def _above(folder: Path, kept: int) -> Path:
    """What is left of a folder without its last `kept` steps and the generic ones before those."""
    for _ in range(kept):
        folder = folder.parent
    while is_generic(folder.name):
        folder = folder.parent
    return folder


def _may_replace(folder: Path, prefix: Steps, near: Path) -> bool:
    """A relative path may lose or gain leading folders, but `camB` and `night/images` never become anything else."""
    kept = _shared_end(folder, prefix)
    if kept == len(prefix) or all(map(is_generic, prefix)):
        return True
    return (kept > 0 or is_generic(prefix[-1])) and near.is_relative_to(_above(folder, kept))


def _base(config: Path, start: str, entries: Sequence[str]) -> Path | None:
    """The folder that a configuration's `path` means: from its own folder or, as in Ultralytics, the working one."""
    if not parts(start):
        return config.parent
    options = [Path(os.path.normpath(folder / os.path.expanduser(start))) for folder in (config.parent, Path.cwd())]
    existing = list({option.resolve(): option for option in reversed(options) if option.is_dir()}.values())[::-1]
    used = [option for option in existing if any(_as_written(option, e) for e in entries if not os.path.isabs(e))]
    if len(used) > 1:
        raise FastdetError(f"{config}: path could be either {used[0]} or {used[1]}; make it absolute")
    return next(iter(used), options[0] if options[0].is_dir() else None)


def _as_written(base: Path | None, entry: str) -> Path | None:
    """Ultralytics' order: the entry itself, then without one leading `../`, which is how Roboflow writes them."""
    if base is None and not os.path.isabs(entry):
        return None
    options = (os.path.normpath(Path(base or "", text)) for text in (entry, entry.removeprefix("../")))
    return next((Path(option) for option in options if os.path.exists(option)), None)


def _lost_groups(
    entries: Sequence[str], found: set[str], start: str | None
) -> Iterator[tuple[Steps, dict[str, Steps]]]:
    """The entries that were not found, in groups of the folders that may be replaced and what each must keep."""
    relative = [entry for entry in entries if start is not None and not re.match(r"/|\w:", entry)]
    if relative:
        yield tuple(parts(start or "")), {entry: tuple(parts(entry)) for entry in relative}
    groups: dict[Steps, dict[str, Steps]] = defaultdict(dict)
    for entry in (entry for entry in entries if entry not in relative):
        steps = tuple(step for step in parts(entry) if step != "..")
        groups[steps[:1]][entry] = steps
    for group in groups.values():
        paths = list(set(group.values()))
        shared = min(len(_shared_start(paths)), *(max(len(path) - 1, 0) for path in paths))
        if found & group.keys():
            shared = 0  # the folders that they share exist
        elif len(paths) == 1 and (len(groups) > 1 or not _FOREIGN.match(next(iter(group)))):
            shared = max((i for i, step in enumerate(paths[0]) if step.lower() not in IMAGE_FOLDERS), default=0)
        if lost := {entry: steps[shared:] for entry, steps in group.items() if entry not in found}:
            yield paths[0][:shared], lost


def _spellings(tail: Steps) -> list[Steps]:
    """The steps as they are, without `..`, and with `images/val` for `val/images` or the reverse."""
    inside = tuple(step for step in tail if step != "..")
    swapped = [(*inside[:-2], *inside[:-3:-1])] if len(inside) > 1 and all(map(is_generic, inside[-2:])) else []
    return [tail, inside, *swapped]


def _collide(entry: str, other: str, found: Mapping[str, list[Path]]) -> bool:
    """Whether two entries that name separate places lead to the same images."""
    (place,), names = found[entry], [Path("/", *parts(fold(text))) for text in (entry, other)]
    nested = names[0].is_relative_to(names[1]) or names[1].is_relative_to(names[0])
    return not nested and any(place.is_relative_to(rival) or rival.is_relative_to(place) for rival in found[other])
