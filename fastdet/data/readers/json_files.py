"""Finds the JSON annotations in a folder, names their splits, and tells COCO's from BDD100k's."""

import re
from functools import partial
from itertools import chain
from pathlib import Path

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, split_kind
from fastdet.data.parsing import read_json, reading
from fastdet.data.readers import bdd100k, coco
from fastdet.data.readers.base import WHOLE, Layout
from fastdet.errors import FastdetError

_HOMES = ("annotations", "labels/det_20", "labels", "det_20")
_PER_FILE_HOMES = ("labels/100k", "100k", "labels/box_track_20", "box_track_20", "labels", ".")
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")
_COCO_KEYS = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_BDD_KEYS = re.compile(rb'"(box2d|poly2d|videoName)"\s*:')


def find(path: Path, folders: Folders) -> Layout | None:
    if path.is_file():
        return Layout({WHOLE: partial(_read, [path], folders)}) if path.suffix.lower() == ".json" else None
    groups = _per_file_groups(path, folders) or _named_groups(path, folders)
    if len(groups) == 1 and not any(map(split_kind, groups)):
        groups = {WHOLE: next(iter(groups.values()))}
    return Layout({name: partial(_read, files, folders) for name, files in groups.items()}) if groups else None


def _head(file: Path) -> bytes:
    """Enough of a file to tell its kind, since a set's files together can run to gigabytes."""
    with reading(file), file.open("rb") as stream:
        return stream.read(1 << 16).replace(b"\0", b"")


def _per_file_groups(root: Path, folders: Folders) -> dict[str, list[Path]]:
    """BDD100k's folders of one file per image or per video."""
    for home in filter(None, (folders.child(root, *name.strip(".").split("/")) or root for name in _PER_FILE_HOMES)):
        groups = {folder.name: folders.files(folder, {".json"}) for folder in folders.split_folders(home)}
        groups = {name: files for name, files in groups.items() if _are_frames(files)}
        if groups:
            return groups
    files = folders.files(root, {".json"})
    return {WHOLE: files} if _are_frames(files) and not any(_named_split(file) for file in files[:20]) else {}


def _are_frames(files: list[Path]) -> bool:
    return any(_BDD_KEYS.search(_head(file)) for file in files[:5])


def _named_groups(root: Path, folders: Folders) -> dict[str, list[Path]]:
    """One file per split, which is named in the file's name or else by its folder."""
    roots = [root, *folders.split_folders(root)]
    homes = roots + [home for top in roots for name in _HOMES if (home := folders.child(top, *name.split("/")))]
    files = [file for home in homes for file in folders.files(home, {".json"})]
    if any(file.name.startswith("instances") for file in files):
        files = [file for file in files if not _OTHER_TASKS.match(file.name)]
    groups: dict[str, list[Path]] = {}
    for file in files:
        if _COCO_KEYS.search(head := _head(file)) or _BDD_KEYS.search(head):
            name = _named_split(file) or _folder_split(file) or file.stem.removeprefix("instances_")
            groups[file.stem if name in groups else name] = [file]
    return groups


def _named_split(file: Path) -> str | None:
    return next(filter(split_kind, reversed(re.split(r"[_. -]", file.stem))), None)


def _folder_split(file: Path) -> str | None:
    return next(filter(split_kind, (folder.name for folder in file.parents[:2])), None)


def _read(files: list[Path], folders: Folders) -> Dataset:
    first, content = files[0], read_json(files[0])
    split = _named_split(first) or _folder_split(first)
    hints = [first.stem.removeprefix("instances_"), *([split] if split else [])]
    hints += [f.name for top in first.parents[:2] for f in folders.split_folders(top) if _same_kind(f.name, split)]
    if isinstance(content, dict) and not {"images", "annotations"}.isdisjoint(content):
        return coco.read(first, content, folders, hints)
    entry = content[0] if isinstance(content, list) and content else content
    if isinstance(entry, dict) and "image_id" in entry:
        raise FastdetError(f"{first}: holds detection results, not annotations")
    if not isinstance(entry, dict) or {"name", "frames"}.isdisjoint(entry):
        raise FastdetError(f"{first}: neither COCO annotations nor BDD100k labels")
    return bdd100k.read(chain([(first, content)], ((file, read_json(file)) for file in files[1:])), folders, hints)


def _same_kind(name: str, split: str | None) -> bool:
    return split is not None and split_kind(name) == split_kind(split)
