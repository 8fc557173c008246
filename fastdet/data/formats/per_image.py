"""What PASCAL VOC, KITTI, VisDrone and LabelMe share: one annotation file for each image, and lists of splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from fastdet.data.dataset import Dataset
from fastdet.data.finding import NOT_FOUND, Finder, listed_id
from fastdet.data.folders import holds_annotations, split_kind
from fastdet.data.formats.base import Collector, Frame, Object, Vocabulary
from fastdet.data.formats.layouts import WHOLE, Home, Layout, homes, homes_by_split
from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.data.parsing import read_list
from fastdet.errors import FastdetError
from fastdet.files import fold

_YEAR = re.compile(r"voc[-_ ]?\d{4}", re.IGNORECASE)
_CLASS_LIST_LINE = re.compile(r".*\s(-1|0|1)")


class Annotation(NamedTuple):
    objects: list[Object]
    size: tuple[int, int] | None = None
    filename: str = ""  # often stale, so it only settles between a.jpg and a.png
    image: Path | None = None  # where the format says which, and it exists
    embedded: bool = False  # the file holds a copy of its image
    left_out: tuple[str, int] = ("", 0)  # a note's reason and amount
    clip: str = ""


@dataclass(frozen=True)
class PerImageFormat:
    name: str
    suffix: str
    is_own: Callable[[bytes], object]
    parse: Callable[[Path], Annotation | None]  # None for a file that is something else
    classes: Sequence[str] = ()
    first_id: int = 0

    def find(self, path: Path, finder: Finder) -> Layout | None:
        if path.is_file():
            reader = _Reader(self, finder, [Home(path.parent, WHOLE, [path])])
            return Layout({WHOLE: partial(reader.read, [path])})
        years = [folder for folder in finder.subfolders(path) if _YEAR.fullmatch(folder.name)]
        found = {root: homes_by_split(homes(finder, root, self.suffix, self.is_own)) for root in years or [path]}
        reader = _Reader(self, finder, [home for chosen, _ in found.values() for home in chosen.values()])
        lists: dict[str, list[Any]] = defaultdict(list)
        folders: dict[str, list[Any]] = defaultdict(list)
        for root, (chosen, _) in found.items():
            for file in _split_lists(root.parent if holds_annotations(root.name) else root, finder) if chosen else ():
                for name in [file.stem, f"{root.name}/{file.stem}"] if years else [file.stem]:
                    lists[name].append((file, chosen))
            for name, home in chosen.items():
                folders[name] += home.files
        splits = {name: partial(reader.read_listed, listed) for name, listed in lists.items()}
        if len(folders) > 1 or not lists:
            splits |= {name: partial(reader.read, files, whole=True) for name, files in folders.items()}
        splits[WHOLE] = partial(reader.read, list(reader.homes), whole=True)
        return Layout(splits, [note for _, notes in found.values() for note in notes]) if folders else None


def _split_lists(root: Path, finder: Finder) -> list[Path]:
    home = finder.child(root, "ImageSets", "Main") or finder.child(root, "ImageSets") or finder.child(root, "Main")
    files = finder.files(home, {".txt"}) if home else []
    if finder.child(root, "testing"):  # KITTI's have no labels, and the same names as its training images
        files = [file for file in files if split_kind(file.stem) != "test"]
    stems = {file.stem for file in files}
    # Beside train.txt the devkit has cat_train.txt, which marks each image 1, 0 or -1 and is no split.
    return [file for file in files if not (file.stem.rpartition("_")[2] in stems - {file.stem} and _marks(file))]


def _marks(file: Path) -> bool:
    return all(_CLASS_LIST_LINE.fullmatch(line) for _, line in read_list(file)[:5])


class _Reader:
    def __init__(self, format: PerImageFormat, finder: Finder, found: Sequence[Home]) -> None:
        self.format, self.finder = format, finder
        self.homes = {file: home.folder for home in found for file in home.files}

    @cached_property
    def _parsed(self) -> dict[Path, Annotation | FastdetError | None]:
        """Every split's files, so that a class has one label in all of them. A bad file stops only its own splits."""
        parsed: dict[Path, Annotation | FastdetError | None] = {}
        for file in self.homes:
            try:
                parsed[file] = self.format.parse(file)
            except FastdetError as error:
                parsed[file] = error
        return parsed

    def read_listed(self, lists: list[tuple[Path, dict[str, Home]]]) -> Dataset:
        files, bad = [], {}
        for listing, by_split in lists:
            own = [home for name, home in by_split.items() if split_kind(name) == split_kind(listing.stem)]
            names = {self._name(file): file for home in own or by_split.values() for file in home.files}
            names = {fold(name): file for name, file in names.items()} | names
            for row, line in read_list(listing):
                name = listed_id(line).removesuffix(self.format.suffix)
                if file := names.get(name) or names.get(fold(name)):
                    files.append(file)
                else:
                    bad[Path(line)] = f"{listing}, line {row}: {line!r} has no {self.format.suffix[1:].upper()} file"
        return self.read(list(dict.fromkeys(files)), bad=bad)

    def read(self, files: list[Path], *, whole: bool = False, bad: dict[Path, str] | None = None) -> Dataset:
        """`whole` says that these are all the files of their folders."""
        collector, frames = Collector(self.format.name, bad_images=bad or {}), []
        groups: dict[Path, dict[Path, Annotation]] = defaultdict(dict)
        for file in files:
            if isinstance(annotation := self._parsed[file], FastdetError):
                raise annotation
            collector.note(f"files left out: not {self.format.name}'s", file, annotation is None)
            if annotation:
                groups[self.homes[file]][file] = annotation
        for home, group in groups.items():
            names = [os.path.relpath(a.image, home) if a.image else self._name(file) for file, a in group.items()]
            beside = [] if holds_annotations(home.name) and not any(each.image for each in group.values()) else [home]
            split = [home.name] if split_kind(home.name) else []
            preferred = [annotation.filename for annotation in group.values()]
            found = self.finder.images(names, home, first=beside, hints=split, preferred=preferred)
            embedded = all(each.embedded for each in group.values())
            collector.notes += [note for note in found.notes if not (embedded and note.reason.startswith(NOT_FOUND))]
            for (file, each), image in zip(group.items(), found.paths, strict=True):
                image = file if each.embedded and not image.exists() else image
                frames.append(Frame(self._name(file), image, file, each.size, each.objects, each.clip))
                collector.note("images read from their annotation file", file, image == file)
                collector.note(each.left_out[0], file, each.left_out[1])
            if whole and found.home:
                for image in sorted(set(self.finder.files(found.home, IMAGE_SUFFIXES, -1)) - set(found.paths)):
                    collector.note("images left out: no annotation file", image)
        objects = (item for each in self._parsed.values() if isinstance(each, Annotation) for item in each.objects)
        return collector.dataset(frames, Vocabulary(objects, self.format.classes), self.format.first_id)

    def _name(self, file: Path) -> str:
        return "/".join([*file.parts[len(self.homes[file].parts) : -1], file.stem])
