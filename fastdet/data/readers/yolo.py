"""YOLO text labels, in Ultralytics' and Darknet's layouts, with or without their configuration files."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, fold, parts, split_kind
from fastdet.data.images import IMAGE_SUFFIXES, read_size
from fastdet.data.parsing import enclosing_box, parse_name, parse_number, read_bytes, read_lines, read_text, reading
from fastdet.data.readers.base import WHOLE, Collector, Layout, Object
from fastdet.errors import FastdetError

MAX_CLASSES = 100_000
_OVERHANG = 0.5  # boxes may overhang the image a little; values further out than this are pixels
_NAME_FILES = ("classes.txt", "_darknet.labels", "names.txt", "labels.txt")
_NOT_LABELS = {*_NAME_FILES, "readme.txt", "readme.dataset.txt", "readme.roboflow.txt", "license.txt"}
_CONFIGS = {".yaml", ".yml", ".data"}


def find_configured(path: Path, folders: Folders) -> Layout | None:
    """A set described by Ultralytics' data.yaml or Darknet's obj.data."""
    if path.is_file():
        configs = [path] if path.suffix.lower() in _CONFIGS else []
    else:
        configs = [file for file in folders.files(path, _CONFIGS) if _describes_a_set(file)]
        configs = [file for file in configs if file.stem.lower() in ("data", "dataset", "obj")] or configs
    if len(configs) > 1:
        raise FastdetError(f"both {configs[0]} and {configs[1]} describe a data set; give one of them as the path")
    if not configs:
        return None
    config, root = _read_config(configs[0]), configs[0].parent
    with reading(configs[0]):
        roots = [Path(os.path.normpath(root / config["path"])), root] if config.get("path") else [root]
        reader = _Reader(folders, roots, _config_names(config, roots, folders), keypoints="kpt_shape" in config)
        entries = {key: value for key, value in config.items() if split_kind(key) and value not in ("", "null", "~")}
    if not entries:
        return _unconfigured(root, reader)
    return Layout({name: partial(reader.read_entries, configs[0], value) for name, value in entries.items()})


def find_bare(path: Path, folders: Folders) -> Layout | None:
    """A set with no configuration: folders of images and labels, or Darknet's lists of images."""
    if path.is_file() and path.suffix.lower() != ".txt":
        return None
    root = path.parent if path.is_file() else path
    homes = [root, *folders.split_folders(root), *filter(None, [folders.child(root, "labels")]), root.parent]
    files = [file for home in homes for file in [*folders.files(home, {".names"}), folders.first(home, _NAME_FILES)]]
    names = next((_read_names(file) for file in files if file), None)
    reader = _Reader(folders, [root], names)
    if not path.is_file():
        return _unconfigured(root, reader)
    if _is_image_list(path):
        return Layout({WHOLE: lambda: reader.read(reader.listed(path))})
    return Layout({WHOLE: lambda: reader.read([(reader.image_of(path), path)])})


def _unconfigured(root: Path, reader: "_Reader") -> Layout | None:
    folders = reader.folders
    sources: dict[str, Path] = {file.stem: file for file in folders.files(root, {".txt"})[:20] if _is_image_list(file)}
    images = folders.child(root, "images")
    for folder in folders.split_folders(root) + (folders.split_folders(images) if images else []):
        sources.setdefault(folder.name, folders.child(folder, "images") or folder)
    sources = sources or {WHOLE: images or root}
    if not any(reader.has_labels(source) for source in sources.values()):
        return None
    splits: dict[str, Callable[[], Dataset]] = {
        name: partial(reader.read_source, source) for name, source in sources.items()
    }
    return Layout(splits)


def _describes_a_set(file: Path) -> bool:
    with reading(file), file.open("rb") as stream:
        head = stream.read(1 << 16).replace(b"\0", b"").lower()
    return b"names" in head and (b"train" in head or b"val" in head or b"nc:" in head)


def _is_image_list(file: Path) -> bool:
    first = read_bytes(file).strip().splitlines()[:1]
    return bool(first) and os.path.splitext(first[0].strip())[1].decode("latin-1").lower() in IMAGE_SUFFIXES


def _read_config(file: Path) -> dict[str, Any]:
    with reading(file):
        if file.suffix.lower() == ".data":
            pairs = (line.partition("=") for _, line in read_lines(file) if line[0] not in "#;")
            return {key.strip().lower(): value.strip() for key, _, value in pairs}
        try:
            # BaseLoader keeps every scalar as text, so classes called "no" or "007" stay as they are written.
            return {key.lower(): value for key, value in yaml.load(read_text(file), yaml.BaseLoader).items()}
        except yaml.YAMLError as error:
            raise ValueError(f"not valid YAML: {error}") from error


def _config_names(config: dict[str, Any], roots: list[Path], folders: Folders) -> list[str]:
    names = config["names"]
    if isinstance(names, str):
        if not (file := _locate(names, roots, folders)):
            raise ValueError(f"cannot find the names file {names!r}")
        return _read_names(file)
    if isinstance(names, dict):
        by_label = {_class_number(label): name for label, name in names.items()}
        names = [by_label.get(label, str(label)) for label in range(max(by_label, default=-1) + 1)]
    return [parse_name(name) for name in names]


def _read_names(file: Path) -> list[str]:
    return [parse_name(line) for _, line in read_lines(file)]


def _class_number(text: str) -> int:
    number = parse_number(text)
    if not (number.is_integer() and 0 <= number < MAX_CLASSES):
        raise ValueError(f"the class {text!r} is not a whole number from 0 to {MAX_CLASSES - 1:,}")
    return int(number)


def _locate(entry: str, roots: list[Path], folders: Folders) -> Path | None:
    """The file or folder that a configuration names. Its leading folders are often those of another machine."""
    if os.path.isabs(entry) and os.path.exists(entry):
        return Path(entry)
    steps = parts(entry)
    tails = [steps[start:] for start in range(max(len(steps), 1))]
    # Roboflow writes ../train/images for train/images, so what lies inside the set comes first.
    for tail in sorted(tails, key=lambda tail: ".." in tail):
        for root in roots:
            if found := folders.child(root, *tail):
                return found
    return None


@dataclass
class _Reader:
    folders: Folders
    roots: list[Path]
    names: list[str] | None
    keypoints: bool = False

    def read_entries(self, config: Path, entries: Any) -> Dataset:
        pairs = []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise FastdetError(f"{config}: a split must be a path or a list of paths")
            if not (source := _locate(entry, self.roots, self.folders)):
                raise FastdetError(f"{config}: cannot find {entry!r}")
            pairs += self._pairs(source)
        return self.read(pairs)

    def read_source(self, source: Path) -> Dataset:
        return self.read(self._pairs(source))

    def has_labels(self, source: Path) -> bool:
        return source.is_file() or any(image and label for image, label in self._pairs(source))

    def image_of(self, label: Path) -> Path:
        home = self.folders.image_home(label.parent, [label.stem], [label.parent.name])
        return self.folders.find_image(home, label.stem) or home / f"{label.stem}.jpg"

    def listed(self, file: Path) -> list[tuple[Path | None, Path | None]]:
        """The images of a list. CVAT can export their labels alone, so they may live elsewhere."""
        lines = list(dict.fromkeys(line for _, line in read_lines(file)))
        nearby = self.folders.image_home(file.parent, lines, [file.stem])
        homes: dict[str, Path] = {}
        pairs: list[tuple[Path | None, Path | None]] = []
        for line in lines:
            folder, _, name = line.replace("\\", "/").rpartition("/")
            if folder not in homes:
                homes[folder] = _locate(folder, [file.parent, *self.roots], self.folders) or nearby
            image = self.folders.find_image(homes[folder], name) or self.folders.find_image(nearby, line)
            image = image or homes[folder] / name
            pairs.append((image, self._label_of(homes[folder] / image.name) or self._label_of(image)))
        return pairs

    def _pairs(self, source: Path) -> list[tuple[Path | None, Path | None]]:
        """Each image with its label file, then each label file that has no image."""
        if source.is_file():
            return self.listed(source)
        pairs = [(image, self._label_of(image)) for image in self.folders.files(source, IMAGE_SUFFIXES, depth=3)]
        used = {label for _, label in pairs if label}
        homes = dict.fromkeys(label.parent for _, label in pairs if label)
        labels = [file for home in homes for file in self.folders.files(home, {".txt"})]
        return [*pairs, *((None, file) for file in labels if file not in used and fold(file.name) not in _NOT_LABELS)]

    def _label_of(self, image: Path) -> Path | None:
        """Beside the image, or where `labels` replaces the last `images` or `JPEGImages` in its path."""
        name, below = f"{image.stem}.txt", []
        for folder in image.parents:
            if folder.name.lower() in ("images", "jpegimages"):
                if label := self.folders.child(folder.parent, "labels", *reversed(below), name):
                    return label
                break
            below.append(folder.name)
        return self.folders.child(image.parent, name)

    def read(self, pairs: list[tuple[Path | None, Path | None]]) -> Dataset:
        collector = Collector()
        for image, label in dict.fromkeys(pairs):
            if image:
                size = read_size(image)
                objects = self._objects(label, size) if label else []
                collector.add(image.stem, image, label or image, size, objects)
                if not label:
                    collector.note("images read as empty: no label file", image)
            elif label:
                collector.note("label files left out: no image", label)
        count = 1 + max((int(record.labels.max(initial=-1)) for record in collector.records), default=-1)
        return collector.dataset("YOLO", self.names or [str(label) for label in range(count)])

    def _objects(self, file: Path, size: tuple[int, int]) -> list[Object]:
        objects = []
        for row, line in read_lines(file):
            with reading(f"{file}, line {row}"):
                first, *rest = line.split()
                box, label = self._box([parse_number(value) for value in rest]), _class_number(first)
                if self.names and label >= len(self.names):
                    raise ValueError(f"class {label} is past the {len(self.names)} class names, which count from 0")
            x1, y1, x2, y2 = (min(max(value, 0), 1) * side for value, side in zip(box, size[::-1] * 2, strict=True))
            objects.append(Object((x1, y1, x2, y2), label))
        return objects

    def _box(self, values: list[float]) -> tuple[float, float, float, float]:
        values = values[:4] if self.keypoints else values
        if len(values) < 4 or len(values) % 2:
            raise ValueError(
                f"expected a class, then x, y, width and height or a polygon; got {len(values) + 1} values"
            )
        if outside := [value for value in values if not -_OVERHANG <= value <= 1 + _OVERHANG]:
            raise ValueError(f"{outside[0]:g} looks like pixels; YOLO coordinates are fractions of the image, 0 to 1")
        if len(values) > 4:
            return enclosing_box(values[0::2], values[1::2])
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
