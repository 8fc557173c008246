"""Pairing images with YOLO's label files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastdet.data.dataset import Dataset
from fastdet.data.finding import Claim, Finder
from fastdet.data.folders import holds_annotations, image_stem, split_kind, split_word
from fastdet.data.formats.base import Collector, Frame
from fastdet.data.formats.layouts import annotation_files
from fastdet.data.formats.yolo_rows import read_objects
from fastdet.data.images import IMAGE_SUFFIXES, read_size
from fastdet.data.parsing import read_list
from fastdet.errors import FastdetError

_Pairs = list[tuple[Path, Path | None]]  # each image, with its label file


def label_path(path: str) -> str:
    """YOLO's rule for where labels are: `labels` takes the place of the last `images` or `JPEGImages`."""
    return re.sub(r"(?i)^(.*[\\/]|)(jpeg)?images(?=[\\/]|$)", r"\1labels", path)


@dataclass(frozen=True)
class YoloReader:
    finder: Finder
    folder: Path  # of the configuration, or else of the set
    names: list[str] | None = None
    rows: str | None = None  # what the configuration, if there is one, says that long rows are

    def is_labelled(self, place: Path) -> bool:
        return place.is_file() or any(map(self._label_of, self.finder.files(place, IMAGE_SUFFIXES, -1)))

    def has_labels(self, place: Path) -> bool:
        return place.is_file() or bool(annotation_files(self.finder, place, ".txt"))

    def read_places(self, places: Sequence[Path]) -> Dataset:
        """Folders of images, lists of images, and single images."""
        collector, pairs = Collector("YOLO"), []
        for place in places:
            if place.is_dir():
                pairs += self._in_folder(place, collector)
            elif place.suffix.lower() in IMAGE_SUFFIXES:
                pairs.append((place, self._label_of(place)))
            else:
                pairs += self._listed(place, collector)
        return self._read(pairs, collector)

    def read_labels(self, folder: Path, files: list[Path], *, whole: bool = True) -> Dataset:
        """Label files. If they are their `whole` folder, any other image in the matching folder has no objects."""
        collector = Collector("YOLO")
        return self._read(self._with_images(folder, files, collector, whole), collector)

    def _in_folder(self, folder: Path, collector: Collector) -> _Pairs:
        images = self.finder.files(folder, IMAGE_SUFFIXES, -1)
        pairs = [(image, self._label_of(image)) for image in images]
        if not images or self.finder.image_folder:
            home = self.finder.child(Path("/"), *Path(label_path(str(folder))).parts[1:]) or folder
            return self._with_images(home, annotation_files(self.finder, home, ".txt", -1), collector, False)
        self.finder.claims.append(Claim(folder, [str(image) for image in images], images))
        used = {label for _, label in pairs if label}
        for home in sorted({label.parent for label in used}):
            for orphan in (file for file in annotation_files(self.finder, home, ".txt") if file not in used):
                collector.note("label files left out: no image", orphan)
        return pairs

    def _listed(self, file: Path, collector: Collector) -> _Pairs:
        names = list(dict.fromkeys(line for _, line in read_list(file)))
        starts = [file.parent, self.folder, Path.cwd()]  # Darknet takes paths from the working folder
        found = self.finder.images(names, file.parent, first=starts, hints=[file.stem])
        labels = [self._label_of(image) for image in found.paths]
        if not any(labels):  # the images are kept apart from what was exported
            wanted = [f"{label_path(image_stem(name))}.txt" for name in names]
            found_labels = self.finder.labels(wanted, file.parent, starts, [file.stem])
            collector.notes += found_labels.notes if found_labels.home else []
            labels = [label if label.exists() else None for label in found_labels.paths]
            if found_labels.home and not found.home:
                home = Path(os.path.commonpath([label.parent for label in labels if label]))
                stems = [
                    os.path.relpath(label.with_suffix(""), home) if label else Path(name).name
                    for label, name in zip(labels, names, strict=True)
                ]
                found = self.finder.images(stems, home, hints=[file.stem])
        collector.notes += found.notes
        return list(zip(found.paths, labels, strict=True))

    def _with_images(self, folder: Path, labels: list[Path], collector: Collector, whole: bool) -> _Pairs:
        names = [label.relative_to(folder).with_suffix("").as_posix() for label in labels]
        beside = [] if holds_annotations(folder.name) else [folder]
        split = split_word(folder.name) or (folder.parent.name if split_kind(folder.parent.name) else None)
        jpegs = [f"{label.stem}.jpg" for label in labels] if whole else []  # a.jpg and a.png then share a.txt
        found = self.finder.images(names, folder, first=beside, hints=[split] if split else [], preferred=jpegs)
        collector.notes += found.notes
        by_image = dict(zip(found.paths, labels, strict=True))
        if not (whole and found.home and found.home in (folder, *self.finder.mirrors(folder))):
            return list(by_image.items())
        by_stem = {image.with_suffix(""): label for image, label in by_image.items()}
        pairs = [(i, by_stem.get(i.with_suffix(""))) for i in self.finder.files(found.home, IMAGE_SUFFIXES, -1)]
        for orphan in sorted(set(labels) - {label for _, label in pairs}):
            collector.note("label files left out: no image", orphan)
        return pairs

    def _label_of(self, image: Path) -> Path | None:
        name, below = f"{image.stem}.txt", list[str]()
        for folder in image.parents:
            if folder.name.lower() in ("images", "jpegimages"):
                home = self.finder.child(folder.parent, "labels") or self.finder.child(folder.parent, "annotations")
                return self.finder.child(home, *reversed(below), name) or self.finder.child(image.parent, name)
            below.append(folder.name)
        return self.finder.child(image.parent, name)

    def _read(self, pairs: _Pairs, collector: Collector) -> Dataset:
        sizes = {}
        for image, label in dict(pairs).items():
            try:
                sizes[image, label] = read_size(image)
                collector.note("images read as empty: no label file", image, label is None)
            except FastdetError as error:
                collector.bad_images[image] = str(error)
        labelled = [(label, size) for (_, label), size in sizes.items() if label]
        objects = iter(read_objects(labelled, self.names, self.rows))
        frames = [
            Frame(i.stem, i, label or i, size, next(objects) if label else []) for (i, label), size in sizes.items()
        ]
        count = 1 + max((int(item.label) for frame in frames for item in frame.objects), default=-1)
        if not self.names:
            collector.note("classes named by number: found no data.yaml, *.names or classes.txt", self.folder, count)
        return collector.dataset(frames, self.names or [str(label) for label in range(count)])
