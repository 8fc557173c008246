"""One reader for each annotation format, and the choice between them."""

from pathlib import Path

from fastdet.data.classes import listing
from fastdet.data.folders import Folders
from fastdet.data.readers import cityscapes, json_files, voc, yolo
from fastdet.data.readers.base import Layout
from fastdet.errors import FastdetError

# Where a folder holds several formats, the most explicit comes first.
_FINDERS = (cityscapes.find, yolo.find_configured, voc.find, json_files.find, yolo.find_bare)


def recognise(path: Path, folders: Folders) -> Layout | None:
    """The data set at `path`, or in the one folder that an archive of it unpacked to."""
    if not path.exists():
        return None
    level = [path]
    for _ in range(3):
        found = {place: layout for place in level if (layout := _find(place, folders))}
        if len(found) > 1:
            raise FastdetError(f"{path} holds several data sets; give one of them: {listing(list(found))}")
        if found:
            return next(iter(found.values()))
        level = [folder for place in level for folder in folders.subfolders(place)][:100]
    return None


def _find(path: Path, folders: Folders) -> Layout | None:
    return next(filter(None, (find(path, folders) for find in _FINDERS)), None)
