"""Which files in a folder are a format's annotations, and which split each belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastdet.data.dataset import Dataset, Note
from fastdet.data.folders import Folders, holds_annotations, is_generic, split_kind, split_word
from fastdet.data.parsing import read_ends
from fastdet.files import fold

WHOLE = "all"
"""The name of the split that holds every image."""

NAME_FILES = ("classes.txt", "_darknet.labels", "names.txt", "labels.txt")

_PROSE = re.compile(r"(readme|license|requirements)\b.*\.txt")
_RESULTS = re.compile(rb'\[(\]|\s*\{\s*"image_id")')  # as `fastdet detect` begins its file
_SAMPLE = 50  # files that decide what a folder holds


class Layout(NamedTuple):
    """A recognised data set: a reader for each of its splits. A set without splits has only `WHOLE`."""

    splits: Mapping[str, Callable[[], Dataset]]
    notes: Sequence[Note] = ()
    rtts_by_default: bool = False


class Home(NamedTuple):
    """A folder of annotation files, and the split that its name or a parent's stands for."""

    folder: Path
    split: str
    files: list[Path]


def annotation_files(folders: Folders, folder: Path, suffix: str, depth: int = 0) -> list[Path]:
    files = folders.files(folder, {suffix}, depth)
    files = [file for file in files if not (file.name.startswith("detections") and _RESULTS.match(read_ends(file)))]
    return [file for file in files if fold(file.name) not in NAME_FILES and not _PROSE.fullmatch(fold(file.name))]


def homes(folders: Folders, place: Path, suffix: str, is_own: Callable[[bytes], object]) -> list[Home]:
    """The folders at `place`, or below it under generic names, whose files pass the test. The likeliest come first."""

    def passes(files: list[Path]) -> bool:
        return any(is_own(read_ends(file)) for file in files[:: len(files) // _SAMPLE + 1] if file.is_file())

    grouped: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    deep = holds_annotations(place.name) or passes(annotation_files(folders, place, suffix))
    for folder, home, split in _visit(folders, place, place, WHOLE, deep):
        grouped[home, split] += annotation_files(folders, folder, suffix)
    found = [Home(folder, split, files) for (folder, split), files in grouped.items() if passes(files)]
    return sorted(found, key=lambda home: not any(map(holds_annotations, home.folder.relative_to(place).parts)))


def homes_by_split(found: Sequence[Home]) -> tuple[dict[str, Home], list[Note]]:
    """One home for each split, or else one for the whole set, and a note of the rest."""
    chosen: dict[str, Home] = {}
    for home in [home for home in found if home.split != WHOLE] or found:
        chosen.setdefault(home.split, home)
    return chosen, [_passed_over(home.folder) for home in found if chosen.get(home.split) is not home]


def files_by_split(found: Sequence[Home], is_own: Callable[[bytes], object]) -> tuple[dict[str, Path], list[Note]]:
    """For formats with one file for each split, which is named in the file's name or else in its folder's."""
    chosen, notes = dict[str, Path](), []
    for folder, split, files in found:
        own = [file for file in files if file.parent == folder and is_own(read_ends(file))]
        named = {file: split_word(file.stem) or (split if split != WHOLE else file.stem) for file in own}
        uses = Counter(named.values())
        for file, name in named.items():
            if chosen.setdefault(name.removeprefix("instances_") if uses[name] == 1 else file.stem, file) != file:
                notes.append(_passed_over(file))
    if len(chosen) == 1 and not any(map(split_kind, chosen)):
        return {WHOLE: next(iter(chosen.values()))}, notes
    return chosen, notes


def split_hints(file: Path) -> list[str]:
    """The likely names of the folder of images that a split's one file describes."""
    folder = file.parent.parent if holds_annotations(file.parent.name) else file.parent
    split = split_word(file.stem) or (folder.name if split_kind(folder.name) else None)
    return [file.stem.removeprefix("instances_"), *filter(None, [split])]


def _passed_over(path: Path) -> Note:
    return Note("other annotations were not read; give them as the path to read them", path)


def _visit(folders: Folders, folder: Path, home: Path, split: str, deep: bool) -> Iterator[tuple[Path, Path, str]]:
    """Each folder, with its nearest generic ancestor and its split. Only `deep` enters folders of other names."""
    yield folder, home, split
    below = list(folders.walk(folder, 1))[1:]
    # VisDrone2019-DET-train and VisDrone2019-DET-val are splits, but a lone my_test_project is not.
    words = {subfolder: word for subfolder in below if (word := split_word(subfolder.name))}
    uses = Counter(words.values())
    for subfolder in (subfolder for subfolder in below if not home.resolve().is_relative_to(subfolder.resolve())):
        if split_kind(subfolder.name) or (len(uses) > 1 and subfolder in words):
            name = subfolder.name if split_kind(subfolder.name) or uses[words[subfolder]] > 1 else words[subfolder]
            yield from _visit(folders, subfolder, subfolder, name, True)
        elif is_generic(subfolder.name) and subfolder.name.lower() != "data":
            yield from _visit(folders, subfolder, subfolder, split, True)
        elif deep:
            yield from _visit(folders, subfolder, home, split, True)
