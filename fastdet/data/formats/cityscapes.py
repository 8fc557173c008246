"""Cityscapes and Foggy Cityscapes, with boxes drawn around the instance polygons."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from fastdet.data.dataset import Dataset
from fastdet.data.finding import Finder
from fastdet.data.folders import Folders, split_kind
from fastdet.data.formats.base import Collector, Frame, Object, enclosing_box
from fastdet.data.formats.layouts import WHOLE, Layout
from fastdet.data.images import IMAGE_SUFFIXES
from fastdet.data.parsing import parse_flag, parse_name, parse_number, parse_size, read_json, reading

_CLASSES = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")
_POLYGONS = "_gtFine_polygons.json"
_IMAGE = re.compile(r"(?P<scene>.+)_leftImg8bit(_foggy_beta_(?P<beta>[\d.]+))?")
_CLEAR = ""

is_own = re.compile(rb'"imgheight"\s*:').search


def find(path: Path, folders: Finder) -> Layout | None:
    single = path.is_file() and path.name.endswith(_POLYGONS)
    inside = next((top for top in [path, *path.parents[2:3]] if top.name == "gtFine" and (single or top == path)), None)
    if not (truth := inside or _folder(path, "gtFine", folders)):
        return None
    splits = {}
    for folder in [path.parents[1]] if single else [f for f in folders.subfolders(truth) if split_kind(f.name)]:
        files = [path] if single else [f for f in folders.files(folder, {".json"}, 1) if f.name.endswith(_POLYGONS)]
        images = _images(truth, folder.name, folders)
        betas = sorted(images.keys() - {_CLEAR})
        choices = {"": betas if betas and _CLEAR not in images else [_CLEAR]}
        if betas and not single:
            choices |= {"_foggy": betas} | {f"_foggy_{beta}": [beta] for beta in betas}
        for suffix, chosen in choices.items() if files else ():
            splits[WHOLE if single else folder.name + suffix] = partial(_read, files, {b: images[b] for b in chosen})
    return Layout(splits, rtts_by_default=True) if splits else None


def _folder(root: Path, name: str, folders: Folders) -> Path | None:
    """`name` in `root`, or in the folder that its archive unpacks to, such as gtFine_trainvaltest."""
    archives = [folder for folder in folders.subfolders(root) if "_trainval" in folder.name]
    return next(filter(None, (folders.child(top, name) for top in [root, *archives])), None)


def _images(truth: Path, split: str, folders: Finder) -> dict[str, dict[str, Path]]:
    """Each scene's image, by fog density."""
    root = truth.parents[1] if "_trainval" in truth.parent.name else truth.parent
    foggy = _folder(root, "leftImg8bit_foggy", folders) or _folder(root, "leftImg8bit_foggyDBF", folders)
    images: dict[str, dict[str, Path]] = defaultdict(dict)
    for top in [folders.image_folder] if folders.image_folder else [_folder(root, "leftImg8bit", folders), foggy]:
        home = folders.child(top, split)
        for image in folders.files(home, IMAGE_SUFFIXES, depth=1) if home else []:
            if match := _IMAGE.fullmatch(image.stem):
                images[match["beta"] or _CLEAR][match["scene"]] = image
    return images


def _read(files: list[Path], images: dict[str, dict[str, Path]]) -> Dataset:
    frames = []
    for file in files:
        scene = file.name.removesuffix(_POLYGONS)
        size, objects = _parse(file)
        for beta, by_scene in images.items():
            name = f"{scene}_leftImg8bit" + (f"_foggy_beta_{beta}" if beta else "")
            usual = file.parents[3].joinpath("leftImg8bit_foggy" if beta else "leftImg8bit", *file.parts[-3:-1])
            frames.append(Frame(name, by_scene.get(scene, usual / f"{name}.png"), file, size, objects, clip=scene))
    return Collector("Cityscapes").dataset(frames, _CLASSES)


def _parse(file: Path) -> tuple[tuple[int, int] | None, list[Object]]:
    content, objects = read_json(file), []
    with reading(file):
        for entry in content["objects"]:
            name = parse_name(entry["label"]).lower()
            if name.removesuffix("group") in _CLASSES and entry["polygon"] and not parse_flag(entry.get("deleted")):
                box = enclosing_box([*map(parse_number, point)] for point in entry["polygon"])
                label = _CLASSES.index(name.removesuffix("group"))
                objects.append(Object(box, label, iscrowd=name.endswith("group")))
        return parse_size(content.get("imgHeight"), content.get("imgWidth")), objects
