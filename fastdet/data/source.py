"""Opening a data set: which split a name means, and which classes and images of it to use."""

import gc
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fastdet.data.classes import align_classes, listing, select_classes, select_rtts_renamed
from fastdet.data.dataset import Dataset, Note
from fastdet.data.demo import DEMO, demo_folder
from fastdet.data.finding import Finder
from fastdet.data.folders import split_kind
from fastdet.data.formats import FORMATS, recognise
from fastdet.data.formats.base import with_distinct_ids, without_repeats
from fastdet.data.formats.layouts import WHOLE
from fastdet.data.summary import require_no_bad_images, without_bad_images
from fastdet.errors import FastdetError

DEFAULT_VAL_FRACTION = 0.1
_ORDER = ("train", "trainval", "val", "test")


@dataclass(frozen=True)
class DataOptions:
    """The keyword arguments of `open_dataset`, as one value that a run can record.

    `classes`, `rename`, `subset`, `val_fraction`, `seed`, `images`, `format` and `skip_bad_images` are described there.
    """

    classes: Sequence[str] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    subset: int | None = None
    val_fraction: float | None = None
    seed: int = 0
    images: str | None = None
    format: str | None = None
    skip_bad_images: bool = False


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
    format: str | None = None,
    skip_bad_images: bool = False,
) -> Dataset:
    """Opens a data set in any of `FORMATS`, or `"demo"`, a generated one.

    Args:
        path: A folder, or one annotation file, which needs no split.
        split: Such as `"val"`, `"VOC2007/test"` or `"train+val"`. None means every image.
        classes: The classes to keep, in label order, after renaming. `"rtts"` selects RTTS's five classes.
        rename: Maps old class names to new ones. Classes that get the same name merge.
        subset: Uses a random subset of this many images.
        val_fraction: Holds out this fraction of the training images as `"val"`, and leaves the rest as `"train"`. It
            applies after `subset`.
        seed: The random seed of `subset` and `val_fraction`.
        images: The images' folder, if it is not near the annotations.
        format: One of `FORMATS`. By default it is detected.
        skip_bad_images: Decodes every image, and leaves out those that cannot be used. `bad_images` names them.
    """
    classes, folder = [classes] if isinstance(classes, str) else classes, str(images) if images else None
    options = DataOptions(classes, rename or {}, subset, val_fraction, seed, folder, format, skip_bad_images)
    return DataSource(path, options).open(split)


open_bdd100k = partial(open_dataset, format="bdd100k")
open_cityscapes = partial(open_dataset, format="cityscapes")
open_coco = partial(open_dataset, format="coco")
open_cvat = partial(open_dataset, format="cvat")
open_kitti = partial(open_dataset, format="kitti")
open_labelme = partial(open_dataset, format="labelme")
open_visdrone = partial(open_dataset, format="visdrone")
open_voc = partial(open_dataset, format="voc")
open_yolo = partial(open_dataset, format="yolo")


def open_training_sets(
    path: str | Path, train_split: str | None = None, val_split: str | None = None, options: DataOptions | None = None
) -> tuple[Dataset, Dataset]:
    """Training and validation sets with the same classes. With no validation split, a seeded tenth is held out.

    Args:
        path: As for `open_dataset`.
        train_split: By default `train`, else `trainval`, else the only split there is.
        val_split: By default `val`, without any images that are also in the training set.
        options: The other arguments of `open_dataset`.
    """
    source = DataSource(path, options)
    train, fraction = source.draw(source.read(train_split or source.training_split)), source.options.val_fraction
    if val_split and fraction is not None and split_kind(val_split) != "val":
        raise FastdetError(f"give a validation split ({val_split!r}) or a validation fraction, not both")
    name = val_split or source.find_split("val")
    if name and fraction is None and not source.is_file:
        val = align_classes(source.read(name), train.class_names)
        unseen = val if val_split else without_images_of(val, train)
        if unseen.records:
            return source.usable(train), source.usable(unseen)
        train = train.with_notes(Note(f"the split {name!r} is trained on, so a tenth is held out instead", Path(path)))
    train, val = train.split(DEFAULT_VAL_FRACTION if fraction is None else fraction, source.options.seed)
    return source.usable(train), source.usable(val)


def without_images_of(val: Dataset, train: Dataset) -> Dataset:
    trained = {os.path.realpath(record.image) for record in train.records}
    shared = {i: record.image for i, record in enumerate(val.records) if os.path.realpath(record.image) in trained}
    notes = [Note("validation images left out: they are trained on", image) for image in shared.values()]
    return val.take(set(range(len(val))) - shared.keys()).with_notes(*notes)


def open_evaluation_set(path: str | Path, split: str | None = None, options: DataOptions | None = None) -> Dataset:
    """Opens the split of a data set on which to evaluate a model.

    Args:
        path: As for `open_dataset`.
        split: By default the validation split, else the test split, else every image.
        options: The other arguments of `open_dataset`.
    """
    source = DataSource(path, options)
    return source.open(split or source.evaluation_splits()[0])


class DataSource:
    """A recognised data set, from which splits can be opened.

    Args:
        path: As for `open_dataset`.
        options: The other arguments of `open_dataset`.

    Attributes:
        splits: The names of its splits.
    """

    def __init__(self, path: str | Path, options: DataOptions | None = None) -> None:
        self.name, self.options = str(path), options or DataOptions()
        location, images = _absolute(path), _absolute(self.options.images) if self.options.images else None
        self._finder = Finder(location, images)
        layout = recognise(location, self._finder, self.options.format)
        # A real set in a folder called demo comes first; a run's output of that name does not.
        if layout is None and self.name == DEMO:
            self._finder = Finder(demo_folder(), images)
            layout = recognise(demo_folder(), self._finder, self.options.format)
        if layout is None:
            formats = f"found no annotations in these formats: {self.options.format or listing(FORMATS)}"
            raise FastdetError(f"{path}: {formats if location.exists() else 'no such file or folder'}")
        self._layout = layout
        self.splits = [name for name in layout.splits if name != WHOLE]
        self.is_file = location.is_file() and not self.splits

    def evaluation_splits(self) -> list[str]:
        """The splits to evaluate on, in order of preference."""
        if self.options.val_fraction is not None:
            return ["val"]
        val = self.find_split("val")
        tests = [name for name in self.splits if split_kind(name) == "test"] if val else [self.find_split("test")]
        return [*filter(None, [val, *tests]), WHOLE]

    @property
    def training_split(self) -> str:
        """`train`, else `trainval`, else the only split there is."""
        if name := self.find_split("train") or self.find_split("trainval"):
            return name
        if len(self.splits) > 1:
            raise FastdetError(f"{self.name} has no training split; choose one of: {listing(self.splits)}")
        return WHOLE

    def overview_splits(self) -> list[str]:
        """The splits to summarise: those that `val_fraction` makes, else the standard ones, else the whole set."""
        if self.options.val_fraction is not None:
            return ["train", "val"]
        usual = sorted(filter(split_kind, self.splits), key=lambda name: _ORDER.index(split_kind(name)))
        if {"train", "val"} <= set(map(split_kind, usual)):
            usual = [name for name in usual if split_kind(name) != "trainval"]
        return usual or [WHOLE]

    def find_split(self, name: str) -> str | None:
        """The set's own spelling of a split's `name`, or None if it has no such split.

        `val` finds `valid` or `val2017`, and `2007_test` finds `VOC2007/test`.
        """
        found = [split for split in self._layout.splits if _plain(split) == _plain(name)]
        if not found and not re.search(r"\d", name) and split_kind(name):
            found = [split for split in self.splits if split_kind(split) == split_kind(name)]
        if len(found) > 1 and name not in found:
            raise FastdetError(f"the split {name!r} of {self.name} could be any of: {listing(found)}")
        return name if name in found else next(iter(found), None)

    def open(self, split: str | None = None) -> Dataset:
        """A `split`, named as for `open_dataset`, with every option applied."""
        kind = split_kind(split or "")
        if self.options.val_fraction is None or kind not in ("train", "val"):
            return self.usable(self.draw(self.read(split)))
        train, val = self.draw(self.read(self.training_split)).split(self.options.val_fraction, self.options.seed)
        return self.usable(train if kind == "train" else val)

    def read(self, split: str | None) -> Dataset:
        """All images of a `split`, with the chosen classes."""
        with _collector_paused():
            dataset = without_repeats(self.parse(split))
        if not (self.options.skip_bad_images and dataset.records):
            require_no_bad_images(dataset)
        if not dataset.records:
            raise FastdetError(f"{self.name}: {f'the split {split!r} has' if split else 'found'} no images")
        dataset, classes, rename = dataset.with_notes(*self._layout.notes), self.options.classes, self.options.rename
        if self._layout.rtts_by_default and not classes:
            return select_rtts_renamed(dataset, rename)
        return select_classes(dataset, classes, rename)

    def parse(self, split: str | None) -> Dataset:
        """A `split` as its files have it: with every class, and with any box that they repeat."""
        return _join([self._read(name) for name in self._resolve(split or WHOLE)])

    def usable(self, dataset: Dataset) -> Dataset:
        """`dataset` without its bad images, if the options say to skip them."""
        return without_bad_images(dataset) if self.options.skip_bad_images else dataset

    def _read(self, name: str) -> Dataset:
        def read_others() -> None:
            for other in (other for other in self.splits if other != name):
                with suppress(FastdetError):  # a bad file stops only its own split
                    self._layout.splits[other]()

        self._finder.claims.clear()
        dataset = self._layout.splits[name]()
        self._finder.require_own(list(self._finder.claims), read_others)
        return dataset

    def draw(self, dataset: Dataset) -> Dataset:
        """The subset of `dataset` that the options ask for, or all of it."""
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
            why = "".join(f"; {note.reason}" for note in self._layout.notes if "no split" in note.reason)
            raise FastdetError(f"{self.name} has no split {split!r}; it has: {listing(self.splits)}{why}")
        raise FastdetError(f"{self.name} has no splits, so no {split!r}: leave the split out")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing makes millions of containers and no cycles. Scanning them over and over would double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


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
        bad_images={image: problem for dataset in sets for image, problem in dataset.bad_images.items()},
    )
