"""YOLO sets, in Ultralytics' and Darknet's layouts, with or without their configuration files."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from fastdet.data.dataset import Dataset, Note
from fastdet.data.finding import Finder
from fastdet.data.folders import image_stem, is_generic, split_kind, split_word
from fastdet.data.formats.layouts import NAME_FILES, WHOLE, Layout, annotation_files, homes, homes_by_split
from fastdet.data.formats.yolo_files import YoloReader, label_path
from fastdet.data.formats.yolo_rows import class_number
from fastdet.data.parsing import parse_name, read_ends, read_lines, read_list, read_text, reading
from fastdet.errors import FastdetError

CONFIGS = (".yaml", ".yml", ".data")

_MOST_ALIASES = 20  # nested ones multiply, and a few dozen can stand for gigabytes
_CONFIG_KEYS = re.compile(rb"(?s)\bnames[\"']?\s*[:=]|\A(?=.*\bnc\s*:)(?=.*\btrain\s*:)")
_ROW = re.compile(rb"(?m)^[ \t]*\S+([ \t]+[-+\d.,e]+){4,}[ \t]*$")


def find_configured(path: Path, finder: Finder) -> Layout | None:
    """A set described by Ultralytics' data.yaml or Darknet's obj.data."""
    configs = [path] if path.is_file() else _configs(path, finder)
    if len(configs) > 1:
        raise FastdetError(f"both {configs[0]} and {configs[1]} describe a data set; give one of them as the path")
    if not configs:
        return None
    reader, start, entries = _read_config(file := configs[0], finder)
    if not entries:
        return _unconfigured(file.parent, finder, reader)
    written = [entry for listed in entries.values() for entry in listed]
    places, notes = finder.places(file, start, written, reader.is_labelled)
    if not any(places.values()):  # exported without the images
        label_places, notes = finder.places(file, start, [label_path(entry) for entry in written], reader.has_labels)
        places = {entry: label_places[label_path(entry)] for entry in written}
    splits = {}
    for name, listed in entries.items():
        if split_kind(name) == "train" or any(places[entry] for entry in listed):
            splits[name] = partial(_read_split, reader, file, start, {entry: places[entry] for entry in listed})
        else:  # Roboflow lists all three, whichever it exports
            notes.append(Note(f"there is no split {name!r}: {listed[0]!r} does not exist", file))
    return Layout(splits, notes) if splits else _unconfigured(file.parent, finder, reader)


def find_bare(path: Path, finder: Finder) -> Layout | None:
    """Folders of images and labels, Darknet's lists of images, or one label file."""
    if path.is_dir():
        return _unconfigured(path, finder, None)
    if _is_image_list(path):
        return Layout({WHOLE: lambda: _nearby_reader(path.parent, finder).read_places([path])})
    return Layout({WHOLE: lambda: _nearby_reader(path.parent, finder).read_labels(path.parent, [path], whole=False)})


def _read_split(reader: YoloReader, config: Path, start: str, places: dict[str, list[Path]]) -> Dataset:
    for entry, options in places.items():
        if len(options) != 1:
            tried = f"is not in {start or config.parent}, and no one folder below {reader.finder.root} fits it"
            problem = f"could be any of {', '.join(map(str, options))}" if options else tried
            raise FastdetError(f"{config}: {entry!r} {problem}. Correct its path, or give its folder as the data set")
    return reader.read_places([place for (place,) in places.values()])


def _unconfigured(root: Path, finder: Finder, known: YoloReader | None) -> Layout | None:
    def reader(folder: Path) -> YoloReader:
        return known or _nearby_reader(folder, finder)

    stems = finder.listing(root).stems
    texts = [file for file in annotation_files(finder, root, ".txt") if file.stem.lower() not in stems]
    lists = {file.stem: file for file in texts[:20] if _is_image_list(file)}
    folders, notes = homes_by_split(homes(finder, root, ".txt", _ROW.search))
    splits = {name: partial(lambda file: reader(root).read_places([file]), file) for name, file in lists.items()}
    for name, (folder, _, files) in folders.items():
        if not lists or (name != WHOLE and split_kind(name) not in map(split_kind, lists)):
            splits[name] = partial(lambda folder, files: reader(folder).read_labels(folder, files), folder, files)
    if not splits and label_path(str(root)) != str(root) and YoloReader(finder, root).is_labelled(root):  # of images
        places = {folder.name: folder for folder in finder.subfolders(root) if split_kind(folder.name)} or {WHOLE: root}
        splits = {name: partial(reader(root).read_places, [place]) for name, place in places.items()}
    return Layout(splits, notes) if splits else None


def _nearby_reader(folder: Path, finder: Finder) -> YoloReader:
    """With the class names of the nearest list or configuration in the set, if there is one."""
    above = [folder]
    while is_generic(above[-1].name) or split_word(above[-1].name) or above[-1].parent.is_relative_to(finder.root):
        if above[-1].parent in above:
            break
        above.append(above[-1].parent)
    beside = [other for top in above[::-1] for other in finder.walk(top, 2) if is_generic(other.name)]
    for home in [*above, *(other for other in beside if all(map(is_generic, other.relative_to(above[-1]).parts)))]:
        if len(configs := _configs(home, finder)) == 1:
            return _read_config(configs[0], finder)[0]
        if file := _names_file(home, finder):
            return YoloReader(finder, above[-1], _read_names(file))
    return YoloReader(finder, above[-1])


def _configs(folder: Path, finder: Finder) -> list[Path]:
    files = [file for file in finder.files(folder, CONFIGS) if _CONFIG_KEYS.search(read_ends(file))]
    return [file for file in files if file.stem.lower() in ("data", "dataset", "obj")] or files


def _names_file(folder: Path, finder: Finder) -> Path | None:
    return next(filter(None, [*finder.files(folder, {".names"}), *(finder.child(folder, n) for n in NAME_FILES)]), None)


def _is_image_list(file: Path) -> bool:
    lines = (line.strip() for line in read_ends(file).decode("utf-8-sig", "replace").splitlines())
    first = next((line.partition(" # ")[0].strip() for line in lines if line and line[0] != "#"), "")
    return image_stem(first) != first


def _read_config(file: Path, finder: Finder) -> tuple[YoloReader, str, dict[str, list[str]]]:
    """The reader of its labels, the folder that its paths start from, and each split's paths."""
    with reading(file):
        config = {key: value for key, value in _parse_config(file).items() if value not in ("", "null", "~", [])}
        rows = (
            "keypoints" if "kpt_shape" in config else "polygons" if config.get("task") in ("segment", "obb") else "any"
        )
        reader = YoloReader(finder, file.parent, _config_names(file, config, finder), rows)
        entries = {
            key: value if isinstance(value, list) else [value] for key, value in config.items() if split_kind(key)
        }
        if not all(isinstance(entry, str) for listed in entries.values() for entry in listed):
            raise ValueError("a split must be a path or a list of paths")
        return reader, config.get("path", "").strip(), entries


def _parse_config(file: Path) -> dict[str, Any]:
    import yaml

    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for _, line in read_list(file) if line[0] != ";")
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    try:
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(read_text(file))) > _MOST_ALIASES:
            raise ValueError(f"has over {_MOST_ALIASES} YAML aliases, which can expand without bound")
        # BaseLoader keeps every scalar as text, so classes called "no" or "007" stay as they are written.
        return {key.lower(): value for key, value in yaml.load(read_text(file), yaml.BaseLoader).items()}
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from error


def _config_names(file: Path, config: dict[str, Any], finder: Finder) -> list[str]:
    if "names" not in config and "nc" in config:
        count, listed = class_number(config["nc"]), _names_file(file.parent, finder)
        return names if listed and len(names := _read_names(listed)) == count else [str(i) for i in range(count)]
    names = config["names"]
    if isinstance(names, str):
        if len(options := finder.places(file, "", [names], Path.is_file)[0][names]) != 1:
            raise ValueError(f"cannot find the names file {names!r}")
        return _read_names(options[0])
    if isinstance(names, dict):
        by_label = {class_number(label): name for label, name in names.items()}
        names = [by_label.get(label, str(label)) for label in range(max(by_label, default=-1) + 1)]
    return [parse_name(name) for name in names]


def _read_names(file: Path) -> list[str]:
    with reading(file):
        if not (lines := read_lines(file)):
            raise ValueError("holds no class names")
        return [parse_name(line) for _, line in lines]
