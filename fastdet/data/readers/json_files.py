"""Finds the JSON annotations in a folder, names their splits, and tells COCO's from BDD100k's."""

import re
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, parts, split_kind
from fastdet.data.parsing import read_head, read_json
from fastdet.data.readers import bdd100k, coco
from fastdet.data.readers.base import WHOLE, Layout
from fastdet.errors import FastdetError

# Where a split's files may be, best first: BDD100k's detection labels come before its tracking labels.
_HOMES = ("annotations", "labels/det_20", "det_20", "labels", ".", "labels/100k", "100k", "labels/box_track_20")
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info|labels)_")
_COCO_KEYS = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_BDD_KEYS = re.compile(rb'"(box2d|poly2d|videoname)"\s*:')


def find(path: Path, folders: Folders) -> Layout | None:
    if path.is_file():
        return Layout({WHOLE: partial(_read, [path], folders)}) if path.suffix.lower() == ".json" else None
    tops = [home for name in _HOMES if (home := folders.child(path, *parts(name)))]
    by_split = [folder for top in tops for folder in folders.split_folders(top)]
    groups: dict[str, list[Path]] = {}
    for home in filter(None, [*tops, *by_split, *(folders.child(folder, "annotations") for folder in by_split)]):
        for name, files in _groups(folders.files(home, {".json"})).items():
            groups.setdefault(name, files)
    if len(groups) == 1 and not any(map(split_kind, groups)):
        groups = {WHOLE: next(iter(groups.values()))}
    return Layout({name: partial(_read, files, folders) for name, files in groups.items()}) if groups else None


def _groups(files: list[Path]) -> dict[str, list[Path]]:
    """One folder's splits: a file for each, or BDD100k's many files, one for each image or video, that make up one."""
    if any(_BDD_KEYS.search(read_head(file)) for file in files[:5]) and not any(map(_named_split, files[:20])):
        return {_folder_split(files[0]) or WHOLE: files}
    if any(file.name.startswith("instances") for file in files):
        files = [file for file in files if not _OTHER_TASKS.match(file.name)]
    names = {
        file: _named_split(file) or _folder_split(file) or file.stem.removeprefix("instances_")
        for file in files
        if _COCO_KEYS.search(head := read_head(file)) or _BDD_KEYS.search(head)
    }
    uses = Counter(names.values())
    return {name if uses[name] == 1 else file.stem: [file] for file, name in names.items()}


def _named_split(file: Path) -> str | None:
    return next(filter(split_kind, reversed(re.split(r"[_. -]", file.stem))), None)


def _folder_split(file: Path) -> str | None:
    folder = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    return folder.name if split_kind(folder.name) else None


def _read(files: list[Path], folders: Folders) -> Dataset:
    first, content = files[0], read_json(files[0])
    hints = [first.stem.removeprefix("instances_")]
    if split := _named_split(first) or _folder_split(first):
        nearby = [folder.name for top in first.parents[:2] for folder in folders.split_folders(top)]
        hints += [split, *(name for name in nearby if split_kind(name) == split_kind(split))]
    if isinstance(content, dict) and not {"images", "annotations"}.isdisjoint(content):
        return coco.read(first, content, folders, hints)
    entry = content[0] if isinstance(content, list) and content else content
    if isinstance(entry, dict) and "image_id" in entry:
        raise FastdetError(f"{first}: holds detection results, not annotations")
    if not isinstance(entry, dict) or {"name", "frames"}.isdisjoint(entry):
        raise FastdetError(f"{first}: neither COCO annotations nor BDD100k labels")
    return bdd100k.read(chain([(first, content)], ((file, read_json(file)) for file in files[1:])), folders, hints)
