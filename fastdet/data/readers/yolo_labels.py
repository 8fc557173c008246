"""Pairing images with YOLO's label files, and reading those."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdet.data.dataset import Dataset
from fastdet.data.folders import Folders, fold, parts
from fastdet.data.images import IMAGE_SUFFIXES, read_size
from fastdet.data.parsing import enclosing_box, parse_number, read_lines, reading
from fastdet.data.readers.base import Collector, Object
from fastdet.errors import FastdetError

MAX_CLASSES = 100_000
NAME_FILES = ("classes.txt", "_darknet.labels", "names.txt", "labels.txt")

_NOT_LABELS = {*NAME_FILES, "readme.txt", "readme.dataset.txt", "readme.roboflow.txt", "license.txt"}
_OVERHANG = 0.5  # boxes may overhang the image a little; values further out than this are pixels

_Pair = tuple[Path | None, Path | None]  # an image and its label file


def class_number(text: str) -> int:
    number = parse_number(text)
    if not (number.is_integer() and 0 <= number < MAX_CLASSES):
        raise ValueError(f"the class {text!r} is not a whole number from 0 to {MAX_CLASSES - 1:,}")
    return int(number)


@dataclass
class LabelReader:
    folders: Folders
    roots: list[Path]  # what relative paths may start from
    names: list[str] | None = None
    keypoints: bool = False

    def read_entries(self, config: Path, entries: Any) -> Dataset:
        """The split that a configuration gives as one or several folders or lists of images."""
        pairs = []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise FastdetError(f"{config}: a split must be a path or a list of paths")
            if not (source := self.locate_split(entry)):
                raise FastdetError(f"{config}: cannot find {entry!r}")
            pairs += self._pairs(source)
        return self._read(pairs)

    def read_source(self, source: Path) -> Dataset:
        return self._read(self._pairs(source))

    def read_label(self, file: Path) -> Dataset:
        return self._read(self._with_images([file]))

    def has_labels(self, source: Path) -> bool:
        return source.is_file() or any(image and label and image.exists() for image, label in self._pairs(source))

    def locate_split(self, entry: str, *first: Path) -> Path | None:
        """The images that a configuration names, or their labels if it was exported without images."""
        return self.locate(entry, *first) or self.locate(entry.replace("images", "labels"), *first)

    def locate(self, entry: str, *first: Path) -> Path | None:
        """The file or folder that a configuration names. Its leading folders are often those of another machine."""
        if os.path.isabs(entry) and os.path.exists(entry):
            return Path(entry)
        steps = parts(entry)
        tails = [steps[start:] for start in range(max(len(steps), 1))]
        # Roboflow writes ../train/images for train/images, so what lies inside the set comes first.
        for tail in sorted(tails, key=lambda tail: ".." in tail):
            for root in [*first, *self.roots]:
                if found := self.folders.child(root, *tail):
                    return Path(os.path.normpath(found))
        return None

    def _pairs(self, source: Path) -> list[_Pair]:
        """Each image with its label file, then each label file that has no image."""
        if source.is_file():
            return self._listed(source)
        pairs = [(image, self._label_of(image)) for image in self.folders.files(source, IMAGE_SUFFIXES, depth=3)]
        if not pairs:
            return self._with_images(self._label_files(source))
        used = {label for _, label in pairs if label}
        homes = sorted({label.parent for label in used})
        return [*pairs, *((None, file) for home in homes for file in self._label_files(home) if file not in used)]

    def _label_files(self, folder: Path) -> list[Path]:
        return [file for file in self.folders.files(folder, {".txt"}) if fold(file.name) not in _NOT_LABELS]

    def _with_images(self, labels: list[Path]) -> list[_Pair]:
        """For labels that were exported without their images, which then live elsewhere."""
        if not labels:
            return []
        home = self.folders.image_home(labels[0].parent, [label.stem for label in labels], [labels[0].parent.name])
        return [(self.folders.find_image(home, label.stem) or home / f"{label.stem}.jpg", label) for label in labels]

    def _listed(self, file: Path) -> list[_Pair]:
        lines = list(dict.fromkeys(line for _, line in read_lines(file)))
        nearby = self.folders.image_home(file.parent, lines, [file.stem])
        homes: dict[str, Path] = {}
        pairs: list[_Pair] = []
        for line in lines:
            folder, _, name = line.replace("\\", "/").rpartition("/")
            if folder not in homes:
                homes[folder] = self.locate_split(folder, file.parent) or nearby
            image = self.folders.find_image(homes[folder], name) or self.folders.find_image(nearby, line)
            image = image or homes[folder] / name
            pairs.append((image, self._label_of(homes[folder] / image.name) or self._label_of(image)))
        return pairs

    def _label_of(self, image: Path) -> Path | None:
        """Where `labels` replaces the last `images` or `JPEGImages` in the image's path, or else beside it."""
        name, below = f"{image.stem}.txt", list[str]()
        for folder in image.parents:
            if folder.name.lower() in ("images", "jpegimages"):
                home = self.folders.first(folder.parent, ("labels", "annotations"))
                return self.folders.child(home, *reversed(below), name) or self.folders.child(image.parent, name)
            below.append(folder.name)
        return self.folders.child(image.parent, name)

    def _read(self, pairs: list[_Pair]) -> Dataset:
        collector = Collector()
        for image, label in dict.fromkeys(pairs):
            if image:
                size = read_size(image)
                collector.add(image.stem, image, label or image, size, self._objects(label, size) if label else [])
                if not label:
                    collector.note("images read as empty: no label file", image)
            elif label:
                collector.note("label files left out: no image", label)
        count = 1 + max((int(record.labels.max(initial=-1)) for record in collector.records), default=-1)
        if not self.names:
            collector.note("classes named by number: found no data.yaml, *.names or classes.txt", self.roots[-1], count)
        return collector.dataset("YOLO", self.names or [str(label) for label in range(count)])

    def _objects(self, file: Path, size: tuple[int, int]) -> list[Object]:
        objects = []
        for row, line in read_lines(file):
            with reading(f"{file}, line {row}"):
                first, *rest = line.split()
                box, label = self._box([parse_number(value) for value in rest]), class_number(first)
                if self.names and label >= len(self.names):
                    raise ValueError(f"class {label} is past the {len(self.names)} class names, which count from 0")
            x1, y1, x2, y2 = (min(max(value, 0), 1) * side for value, side in zip(box, size[::-1] * 2, strict=True))
            objects.append(Object((x1, y1, x2, y2), label))
        return objects

    def _box(self, values: list[float]) -> tuple[float, float, float, float]:
        values = values[:4] if self.keypoints else values
        if len(values) < 4 or len(values) % 2:
            raise ValueError(f"expected a class, then x y width height or a polygon; got {len(values) + 1} values")
        if outside := [value for value in values if not -_OVERHANG <= value <= 1 + _OVERHANG]:
            raise ValueError(f"{outside[0]:g} looks like pixels; YOLO coordinates are fractions of the image, 0 to 1")
        if len(values) > 4:
            return enclosing_box(values[0::2], values[1::2])
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
