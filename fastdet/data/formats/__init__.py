"""One reader for each annotation format, and the choice between them."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from fastdet.data.classes import listing
from fastdet.data.finding import Finder
from fastdet.data.formats import bdd100k, cityscapes, coco, cvat, kitti, labelme, visdrone, voc, yolo
from fastdet.data.formats.layouts import Layout, annotation_files
from fastdet.data.parsing import read_ends
from fastdet.errors import FastdetError


class _Format(NamedTuple):
    name: str
    find: Callable[[Path, Finder], Layout | None]
    suffixes: Collection[str]
    is_own: Callable[[bytes], object] = bool


# Where a folder holds several formats, the most explicit comes first.
_FORMATS = (
    _Format("cityscapes", cityscapes.find, [".json"], cityscapes.is_own),
    _Format("yolo", yolo.find_configured, yolo.CONFIGS),
    _Format("voc", voc.find, [".xml"], voc.is_own),
    _Format("cvat", cvat.find, [".xml"], cvat.is_own),
    _Format("bdd100k", bdd100k.find, [".json"], bdd100k.is_own),
    _Format("coco", coco.find, [".json"], coco.is_own),
    _Format("labelme", labelme.find, [".json"], labelme.is_own),
    _Format("kitti", kitti.find, [".txt"], kitti.is_own),
    _Format("visdrone", visdrone.find, [".txt"], visdrone.is_own),
    _Format("yolo", yolo.find_bare, [".txt"]),
)
FORMATS = tuple(sorted({format.name for format in _FORMATS}))

_USUAL = {".json": "coco", ".xml": "voc", ".txt": "yolo"}  # whose reader says what is wrong with a file of no format


def recognise(path: Path, finder: Finder, name: str | None = None) -> Layout | None:
    """The data set at `path`, or in the one folder that an archive of it unpacked to. `name` fixes its format."""
    if name is not None and name.lower() not in FORMATS:
        raise FastdetError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
    formats = [format for format in _FORMATS if name is None or format.name == name.lower()]
    if path.is_file():
        formats = [format for format in formats if path.suffix.lower() in format.suffixes]
        usual = [format for format in formats if name or format.name == _USUAL.get(path.suffix.lower(), "yolo")]
        formats = [format for format in formats if format.is_own(read_ends(path))] + usual
    level = [path] if path.exists() else []
    for _ in range(3):
        layouts = {place: next(filter(None, (each.find(place, finder) for each in formats)), None) for place in level}
        if len(found := [place for place in level if layouts[place]]) > 1:
            raise FastdetError(f"{path} holds several data sets; give one of them: {listing(found)}")
        if found:
            return layouts[found[0]]
        level = [folder for place in level for folder in finder.subfolders(place)][:100]
    for each in formats if name and path.is_dir() else ():  # its reader says what is wrong with the first file
        for file in [file for suffix in each.suffixes for file in annotation_files(finder, path, suffix, 3)][:1]:
            for read in (each.find(file, finder) or Layout({})).splits.values():
                read()
            raise FastdetError(f"{file}: holds no annotations in the format {name}, or is not where they belong")
    return None
