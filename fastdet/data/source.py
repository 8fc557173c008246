"""Opening a data set: which split a name means, and which classes and images of it to use."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fastdet.data.classes import align_classes, listing, select_classes
from fastdet.data.dataset import Dataset
from fastdet.data.demo import DEMO, demo_folder
from fastdet.data.folders import Folders, split_kind
from fastdet.data.readers import recognise
from fastdet.data.readers.base import WHOLE, with_distinct_ids
from fastdet.errors import FastdetError

DEFAULT_VAL_FRACTION = 0.1
_ORDER = ("train", "trainval", "val", "test")


@dataclass(frozen=True)
class DataOptions:
    """The keyword arguments of `open_dataset`, as one value that a run can record."""

    classes: Sequence[str] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    subset: int | None = None
    val_fraction: float | None = None
    seed: int = 0
    images: str | None = None


def open_dataset(
    path: str | Path,
    split: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    subset: int | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    images: str | Path | None = None,
) -> Dataset:
    """Opens a PASCAL VOC, COCO, YOLO, BDD100k or Cityscapes set, or `"demo"`, a generated one.

    Args:
        path: A folder, or one annotation file, which needs no split.
        split: Such as `"val"`, `"VOC2007/test"` or `"train+val"`. None is every image.
        classes: The classes to keep, in label order, after renaming. `"rtts"` maps to RTTS's five.
        rename: Old class name to new. Classes that get the same name merge.
        subset: Draws this many images.
        val_fraction: Makes `"val"` this share of the training images (of their subset), and `"train"` the rest.
        seed: Fixes both draws.
        images: The images' folder, if it is not near the annotations.
    """
    classes = [classes] if isinstance(classes, str) else classes
    options = DataOptions(classes, rename or {}, subset, val_fraction, seed, str(images) if images else None)
    return DataSource(path, options).open(split)


def open_training_sets(
    path: str | Path, train_split: str | None = None, val_split: str | None = None, options: DataOptions | None = None
) -> tuple[Dataset, Dataset]:
    """Training and validation sets with the same classes. With no validation split, a seeded tenth is held out."""
    source = DataSource(path, options)
    train = source.draw(source.read(train_split or source.training_split))
    if val_split and source.options.val_fraction is not None and split_kind(val_split) != "val":
        raise FastdetError(f"give a validation split ({val_split!r}) or a validation fraction, not both")
    name = val_split or source.find_split("val")
    if name and source.options.val_fraction is None and not source.is_file:
        val = align_classes(source.read(name), train.class_names)
        # Unless asked for by name, never validate on training images: `trainval` holds `val`, and so may a data.yaml.
        if val_split or {record.image for record in train.records}.isdisjoint(r.image for r in val.records):
            return train, val
    fraction = source.options.val_fraction
    return train.split(DEFAULT_VAL_FRACTION if fraction is None else fraction, source.options.seed)


def open_evaluation_set(path: str | Path, split: str | None = None, options: DataOptions | None = None) -> Dataset:
    """The split to score on: by default the validation split, else the test split, else every image."""
    source = DataSource(path, options)
    drawn = "val" if source.options.val_fraction is not None else None
    return source.open(split or drawn or source.find_split("val") or source.find_split("test"))


class DataSource:
    """A recognised data set, from which splits can be opened."""

    def __init__(self, path: str | Path, options: DataOptions | None = None) -> None:
        self.name, self.options = str(path), options or DataOptions()
        location, folders = _absolute(path), Folders(_absolute(self.options.images) if self.options.images else None)
        # A real set in a folder called demo comes first; a run's output of that name does not.
        layout = recognise(location, folders) or (recognise(demo_folder(), folders) if self.name == DEMO else None)
        if layout is None:
            formats = "found no PASCAL VOC, COCO, YOLO, BDD100k or Cityscapes annotations"
            raise FastdetError(f"{path}: {formats if location.exists() else 'no such file or folder'}")
        self._layout = layout
        self.splits = [name for name in layout.splits if name != WHOLE]
        self.is_file = location.is_file() and not self.splits

    @property
    def training_split(self) -> str:
        """`train`, else `trainval`, else the only split there is."""
        if name := self.find_split("train") or self.find_split("trainval"):
            return name
        if len(self.splits) > 1:
            raise FastdetError(f"{self.name} has no training split; choose one of: {listing(self.splits)}")
        return WHOLE

    def overview_splits(self) -> list[str]:
        """The splits that describe the set: the drawn ones, else its usual ones, else the whole."""
        if self.options.val_fraction is not None:
            return ["train", "val"]
        usual = sorted(filter(split_kind, self.splits), key=lambda name: _ORDER.index(split_kind(name)))
        if {"train", "val"} <= set(map(split_kind, usual)):
            usual = [name for name in usual if split_kind(name) != "trainval"]
        return usual or [WHOLE]

    def find_split(self, name: str) -> str | None:
        """The set's own name for a split: `val` finds `valid` or `val2017`, and `2007_test` finds `VOC2007/test`."""
        found = [split for split in self._layout.splits if _plain(split) == _plain(name)]
        if not found and not re.search(r"\d", name) and split_kind(name):
            found = [split for split in self.splits if split_kind(split) == split_kind(name)]
        if len(found) > 1 and name not in found:
            raise FastdetError(f"the split {name!r} of {self.name} could be any of: {listing(found)}")
        return name if name in found else next(iter(found), None)

    def open(self, split: str | None = None) -> Dataset:
        """A split, with every option applied."""
        kind = split_kind(split or "")
        if self.options.val_fraction is None or kind not in ("train", "val"):
            return self.draw(self.read(split))
        train, val = self.draw(self.read(self.training_split)).split(self.options.val_fraction, self.options.seed)
        return train if kind == "train" else val

    def read(self, split: str | None) -> Dataset:
        """All of a split's images, with the chosen classes."""
        dataset = _join([self._layout.splits[name]() for name in self._resolve(split or WHOLE)])
        if not dataset.records:
            raise FastdetError(f"{self.name}: {f'the split {split!r} has' if split else 'found'} no images")
        classes = self.options.classes or (None if self.options.rename else self._layout.default_classes)
        return select_classes(dataset, classes, self.options.rename)

    def draw(self, dataset: Dataset) -> Dataset:
        return dataset if self.options.subset is None else dataset.subset(self.options.subset, self.options.seed)

    def _resolve(self, split: str) -> list[str]:
        if self.is_file or (not self.splits and split_kind(split) in ("train", "trainval")):
            return [WHOLE]
        if name := self.find_split(split):
            return [name]
        if split == WHOLE:
            return self.splits
        if "+" in split:
            return [name for part in split.split("+") for name in self._resolve(part)]
        if self.splits:
            raise FastdetError(f"{self.name} has no split {split!r}; it has: {listing(self.splits)}")
        raise FastdetError(
            f"{self.name} has no splits, so no {split!r}: leave the split out, or draw one with --val-fraction"
        )


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _plain(split: str) -> str:
    return re.sub(r"^voc(?=\W?\d)|[\s/\\_-]", "", split.casefold())


def _join(sets: list[Dataset]) -> Dataset:
    """Several splits as one, with each image once."""
    if len(sets) == 1:
        return sets[0]
    names = sets[0].class_names
    for dataset in sets[1:]:
        names = names + sorted(set(dataset.class_names) - set(names))
    sets = [align_classes(dataset, names) for dataset in sets]
    return replace(
        sets[0],
        records=with_distinct_ids(list({r.image: r for dataset in sets for r in dataset.records}.values())),
        categories=list({category.name: category for dataset in sets for category in dataset.categories}.values()),
        notes=[note for dataset in sets for note in dataset.notes],
    )
