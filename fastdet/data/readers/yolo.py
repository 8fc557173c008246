"""YOLO sets, in Ultralytics' and Darknet's layouts, with or without their configuration files."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from fastdet.data.folders import Folders, image_stem, split_kind
from fastdet.data.parsing import parse_name, read_head, read_lines, read_text, reading
from fastdet.data.readers.base import WHOLE, Layout
from fastdet.data.readers.yolo_labels import NAME_FILES, LabelReader, class_number
from fastdet.errors import FastdetError

_CONFIGS = {".yaml", ".yml", ".data"}
_NAMES_KEY = re.compile(rb"\bnames[\"']?\s*[:=]")


def find_configured(path: Path, folders: Folders) -> Layout | None:
    """A set described by Ultralytics' data.yaml or Darknet's obj.data."""
    configs = _configs(path, folders)
    if len(configs) > 1:
        raise FastdetError(f"both {configs[0]} and {configs[1]} describe a data set; give one of them as the path")
    if not configs:
        return None
    reader, entries = _read_config(configs[0], folders)
    if not entries:
        return _unconfigured(configs[0].parent, reader)
    return Layout({name: partial(reader.read_entries, configs[0], value) for name, value in entries.items()})


def find_bare(path: Path, folders: Folders) -> Layout | None:
    """Folders of images and labels, Darknet's lists of images, or one label file."""
    if path.is_dir():
        layout = _unconfigured(path, LabelReader(folders, [path]))
        return layout and _unconfigured(path, _nearby_reader(path, folders))
    if path.suffix.lower() != ".txt":
        return None
    reader = _nearby_reader(path.parent, folders)
    return Layout({WHOLE: partial(reader.read_source if _is_image_list(path) else reader.read_label, path)})


def _unconfigured(root: Path, reader: LabelReader) -> Layout | None:
    folders = reader.folders
    texts = [file for file in folders.files(root, {".txt"}) if not folders.has_image(root, file.stem)]
    sources = {file.stem: file for file in texts[:20] if _is_image_list(file)}
    top = folders.first(root, ("images", "JPEGImages", "labels"))
    for folder in folders.split_folders(root) + (folders.split_folders(top) if top else []):
        sources.setdefault(folder.name, folders.first(folder, ("images", "labels")) or folder)
    if not sources and not top and not folders.files(root, {".txt"}):
        return None  # a set further down has a layout of its own
    sources = sources or {WHOLE: top or root}
    if not any(reader.has_labels(source) for source in sources.values()):
        return None
    return Layout({name: partial(reader.read_source, source) for name, source in sources.items()})


def _nearby_reader(root: Path, folders: Folders) -> LabelReader:
    """With the class names of a list or a configuration in or just above `root`, if there is one."""
    labels = folders.child(root, "labels") or root
    for home in [root, labels, *folders.split_folders(root), *folders.split_folders(labels), *root.parents[:2]]:
        if file := next(iter(folders.files(home, {".names"})), None) or folders.first(home, NAME_FILES):
            return LabelReader(folders, [root], _read_names(file))
        if len(configs := _configs(home, folders)) == 1:
            return _read_config(configs[0], folders)[0]
    return LabelReader(folders, [root])


def _configs(path: Path, folders: Folders) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in _CONFIGS else []
    files = [file for file in folders.files(path, _CONFIGS) if _NAMES_KEY.search(read_head(file))]
    return [file for file in files if file.stem.lower() in ("data", "dataset", "obj")] or files


def _is_image_list(file: Path) -> bool:
    first = next((line.strip().decode("latin-1") for line in read_head(file).splitlines() if line.strip()), "")
    return image_stem(first) != first


def _read_config(file: Path, folders: Folders) -> tuple[LabelReader, dict[str, Any]]:
    """The reader of its labels, and each split's path or paths."""
    with reading(file):
        config = _parse_config(file)
        stated = [Path(os.path.normpath(file.parent / config["path"]))] if config.get("path") else []
        reader = LabelReader(folders, [*stated, file.parent], keypoints="kpt_shape" in config)
        reader.names = _config_names(config["names"], reader)
    entries = {key: value for key, value in config.items() if split_kind(key) and value not in ("", "null", "~")}
    if isinstance(entries.get("test"), str) and not reader.locate_split(entries["test"]):
        del entries["test"]  # Roboflow lists a test split even when it exports none
    return reader, entries


def _parse_config(file: Path) -> dict[str, Any]:
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for _, line in read_lines(file) if line[0] not in "#;")
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    try:
        # BaseLoader keeps every scalar as text, so classes called "no" or "007" stay as they are written.
        return {key.lower(): value for key, value in yaml.load(read_text(file), yaml.BaseLoader).items()}
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from error


def _config_names(names: Any, reader: LabelReader) -> list[str]:
    if isinstance(names, str):
        if not (file := reader.locate(names)) or not file.is_file():
            raise ValueError(f"cannot find the names file {names!r}")
        return _read_names(file)
    if isinstance(names, dict):
        by_label = {class_number(label): name for label, name in names.items()}
        names = [by_label.get(label, str(label)) for label in range(max(by_label, default=-1) + 1)]
    return [parse_name(name) for name in names]


def _read_names(file: Path) -> list[str]:
    with reading(file):
        if not (lines := read_lines(file)):
            raise ValueError("holds no class names")
        return [parse_name(line) for _, line in lines]
