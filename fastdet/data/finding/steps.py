"""Paths as tuples of folder names, called steps, and the comparisons that every kind of search needs."""

import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from fastdet.data.folders import IMAGE_FOLDERS, Folders, holds_annotations, image_stem, is_generic, parts, split_kind
from fastdet.files import fold

REPAIR_DEPTH = 5  # how many levels of folders a repair searches
FOREIGN = re.compile(r"/|\.\./|\w+:")  # absolute, leading outside, on a drive or on a server

Steps = tuple[str, ...]


def descend(disk: Folders, folder: Path | None, steps: Iterable[str]) -> Path | None:
    """As `Folders.child`, but `val` also finds `valid` or `val2017` if there is only one such folder."""
    for step in steps:
        if not (found := disk.child(folder, step)) and folder and split_kind(step):
            alike = [other for other in disk.subfolders(folder) if _same_split(step, other.name)]
            found = alike[0] if len(alike) == 1 else None
        folder = found
    return folder


def listed_id(line: str) -> str:
    """The id in a line of a split's list, which people also write as the path of the image or of its annotation."""
    steps = parts(line)
    marks = [i + 1 for i, step in enumerate(steps[:-1]) if step.lower() in IMAGE_FOLDERS or holds_annotations(step)]
    start = max(marks, default=-1 if FOREIGN.match(line.replace("\\", "/")) else 0)
    return image_stem("/".join(steps[start:]))


def generic_folders(folder: Path) -> list[Path]:
    """The folder and its parents, for as long as their names are generic."""
    return list(takewhile(lambda up: is_generic(up.name) and up.name != "data", [folder, *folder.parents]))


def shared_start(paths: Iterable[Steps]) -> Steps:
    return tuple(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False)))


def shared_end(folder: Path, prefix: Steps) -> int:
    return len(shared_start(tuple(map(fold, reversed(path))) for path in (folder.parts, prefix)))


def above(folder: Path, kept: int) -> Path:
    """What is left of a folder without its last `kept` steps and the generic ones before those."""
    for _ in range(kept):
        folder = folder.parent
    while is_generic(folder.name):
        folder = folder.parent
    return folder


def _same_split(first: str, second: str) -> bool:
    years = {re.sub(r"\D", "", name) for name in (first, second)} - {""}
    return split_kind(first) == split_kind(second) and len(years) < 2
