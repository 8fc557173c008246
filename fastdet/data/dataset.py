"""A detection data set in memory, whatever format it was read from."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastdet.data.images import read_interleaved, read_size
from fastdet.data.samples import as_columns, as_pixels
from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange, contiguous

T = TypeVar("T")
Id = int | str
Target = dict[str, Tensor]
"""`boxes` float32 `[N, 4]` as `(x1, y1, x2, y2)` in pixels, `labels` int64 from 0, bool `difficult` and `iscrowd`."""

LEFT_OUT = -1
"""The label of a class that was not selected."""


@dataclass(frozen=True, eq=False, slots=True)
class Record:
    """One image's annotations, without its pixels. Arrays are NumPy's, which cross to loader workers cheaply.

    Attributes:
        id: The id in the annotation file, or else the image's name without its suffix.
        image: The image's file. With `fetch`, it is only a name.
        source: The annotation file.
        stated_size: `(height, width)`, where the annotation gives one.
        boxes: float64 `[N, 4]` as `(x1, y1, x2, y2)`, as annotated, so they may overhang the image.
        labels: int64 `[N]`, from 0.
        difficult: bool `[N]`.
        iscrowd: bool `[N]`.
        area: Float `[N]`: COCO's mask area where there is one, else the box's.
        ignored: Float `[M, 4]`: regions in which nothing was annotated.
        clip: A name shared by the frames of a video, and by other near copies of one picture.
        fetch: For an image that is not a file, a function that returns its pixels and objects for a seed.
        digest: A hash of such an image's pixels.
        excluded: The regions of `ignored` in which a detection is dropped even if it finds an object, as in VisDrone.
    """

    id: Id
    image: Path
    source: Path
    stated_size: tuple[int, int] | None
    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray
    iscrowd: np.ndarray
    area: np.ndarray
    ignored: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    clip: str = ""
    fetch: Callable[[int], tuple[Tensor, dict[str, np.ndarray]]] | None = None
    digest: str = ""
    excluded: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))

    @classmethod
    def in_memory(
        cls, number: int, pixels: Tensor, columns: Mapping[str, Any], fetch: Callable[[int], Any] | None = None
    ) -> "Record":
        """The record of an image that is not a file.

        Args:
            number: Its id.
            pixels: uint8 `[3, H, W]`, on the CPU.
            columns: Its `boxes`, `labels`, `difficult`, `iscrowd` and `area`.
            fetch: Gives the pixels and columns again. Without it, the record keeps `pixels`.
        """
        name, size = Path(f"item {number}"), (pixels.shape[1], pixels.shape[2])
        fetch = fetch or partial(_held, pixels)
        return cls(number, name, name, size, **columns, fetch=fetch, digest=pixel_digest(pixels))

    @property
    def size(self) -> tuple[int, int]:
        """`(height, width)`, from the annotation or else from the image's header."""
        return self.stated_size or read_size(self.image)

    def require_size(self, size: tuple[int, int]) -> None:
        """Raises if the boxes were drawn on an image of another `size`, which is `(height, width)`."""
        if self.stated_size in (None, size):
            return
        height, width = self.size
        message = f"{self.image} is {size[1]}×{size[0]}, but {self.source} says {width}×{height}"
        if (width, height) == size:
            message += (
                ". Images are read with their EXIF rotation applied: if the boxes were drawn without it, remove the"
                " image's orientation tag; otherwise correct the size"
            )
        raise FastdetError(message)

    def keep(self, mask: np.ndarray) -> "Record":
        """The record with only the objects where `mask`, bool `[N]`, is true."""
        columns = ("boxes", "labels", "difficult", "iscrowd", "area")
        return self if mask.all() else replace(self, **{name: getattr(self, name)[mask] for name in columns})

    def target(self, size: tuple[int, int]) -> Target:
        """The objects as tensors, clipped to an image whose `size` is `(height, width)`, without those outside it.

        Returns:
            float32 `boxes [N, 4]` as `(x1, y1, x2, y2)`, int64 `labels [N]`, and bool `difficult [N]` and
            `iscrowd [N]`.
        """
        clipped = self.boxes.clip(0, size[::-1] * 2).astype(np.float32)
        visible = (clipped[:, 2:] > clipped[:, :2]).all(1)
        columns = {"boxes": clipped, "labels": self.labels, "difficult": self.difficult, "iscrowd": self.iscrowd}
        return {name: torch.from_numpy(column[visible]) for name, column in columns.items()}


class Category(NamedTuple):
    """A class as the annotation files have it, and the label that it has here."""

    id: Id
    name: str
    label: int


class Note(NamedTuple):
    """Something in a file that was left out or read in a particular way."""

    reason: str
    file: Path
    amount: int = 1


@dataclass(frozen=True, eq=False)
class Dataset(torch.utils.data.Dataset[tuple[Tensor, Target]]):
    """A sequence of `(image, target)`, with uint8 `[3, H, W]` images. Methods return new data sets.

    `open_dataset`, `as_dataset` and `from_records` make one. A target is as `Record.target` returns it.

    Attributes:
        format: One of `FORMATS`, or `"records"`.
        class_names: The name of each class, in label order from 0.
        records: The annotations of each image.
        categories: The classes as the annotation files have them.
        notes: What was left out, or read in a particular way.
        undrawn: The images that were left out when a random subset or split was drawn.
        effect: A function of an image and its path, such as `Fog`, that is applied to each image.
        bad_images: The unusable images that were left out, each with the reason.
        pixel_range: As for `read_image`. Training and evaluation set it to the model's.
    """

    format: str
    class_names: list[str]
    records: list[Record] = field(repr=False)
    categories: list[Category] = field(repr=False)
    notes: list[Note] = field(default_factory=list, repr=False)
    undrawn: list[Record] = field(default_factory=list, repr=False)
    effect: Callable[[Tensor, Path], Tensor] | None = None
    bad_images: dict[Path, str] = field(default_factory=dict, repr=False)
    pixel_range: PixelRange | None = None

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, Any] | Record], class_names: Sequence[str]) -> "Dataset":
        """A data set from annotations that you have read yourself.

        Args:
            records: A dict for each image. `image` is a file's path, which is read when it is used, or pixels: a PIL
                image, a NumPy `[H, W, 3]` or a tensor `[3, H, W]`. `boxes` are `[N, 4]` as `(x1, y1, x2, y2)` in its
                pixels, and `labels` are `[N]`, from 0. `iscrowd`, `difficult` and `area`, each `[N]`, are optional.
            class_names: The name of each class, in label order.
        """
        if isinstance(class_names, str) or not class_names or not all(isinstance(name, str) for name in class_names):
            raise FastdetError(f"class_names must be a list of names, got {class_names!r}")
        made = [x if isinstance(x, Record) else _record(i, x, len(class_names)) for i, x in enumerate(records)]
        if not made:
            raise FastdetError("the data set has no images")
        return cls("records", list(class_names), made, [Category(i, name, i) for i, name in enumerate(class_names)])

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        return self.sample(index)

    def sample(self, index: int, seed: int = 0) -> tuple[Tensor, Target]:
        """Item `index`. If it comes from a user's data set that draws random numbers, they are seeded with `seed`."""
        image, target = self._sample(index, seed)
        return image if self.records[index].fetch else contiguous(image), target

    def _sample(self, index: int, seed: int) -> tuple[Tensor, Target]:
        record = self.records[index]
        if record.fetch:
            image, columns = record.fetch(seed)
            record = replace(record, **columns)  # type: ignore[arg-type]
        else:
            image = self._read(record)
        target = record.target((image.shape[1], image.shape[2]))
        return (self.effect(image, record.image) if self.effect else image), target

    def image(self, index: int) -> Tensor:
        """The image of item `index` alone, uint8 `[3, H, W]`, not necessarily contiguous."""
        record = self.records[index]
        image = record.fetch(0)[0] if record.fetch else self._read(record)
        return self.effect(image, record.image) if self.effect else image

    def _read(self, record: Record) -> Tensor:
        image = read_interleaved(record.image, self.pixel_range)
        record.require_size((image.shape[1], image.shape[2]))
        return image

    @property
    def category_ids(self) -> list[Id]:
        """The annotation files' own id of each class. A class that they lack gets an unused number."""
        own = {category.label: category.id for category in reversed(self.categories)}
        unused = 1 + max((c.id for c in self.categories if isinstance(c.id, int)), default=-1)
        return [own.get(label, unused + label) for label in range(len(self.class_names))]

    def with_effect(self, effect: Callable[[Tensor, Path], Tensor] | None) -> "Dataset":
        """The same set with an `effect`, such as `Fog`, on every image that it yields. None removes it."""
        return replace(self, effect=effect)

    def with_notes(self, *notes: Note) -> "Dataset":
        """The same set with more `notes`, which its summary reports."""
        return replace(self, notes=[*self.notes, *notes])

    def relabel(self, class_names: Sequence[str], new_labels: Mapping[int, int]) -> "Dataset":
        """The set with other classes.

        Args:
            class_names: The name of each new class, in label order.
            new_labels: Maps old labels to new ones. Objects whose label is not a key are left out, and noted.
        """
        table = np.array([new_labels.get(label, LEFT_OUT) for label in range(len(self.class_names))], np.int64)
        records, notes = [], list(self.notes)
        for record in self.records:
            labels = table[record.labels]
            dropped = labels == LEFT_OUT
            if dropped.any():
                notes.append(Note("boxes left out: their class is not selected", record.source, int(dropped.sum())))
            fetch = partial(_relabelled, record.fetch, table) if record.fetch else None
            records.append(replace(record, labels=labels, fetch=fetch).keep(~dropped))
        categories = [c._replace(label=new_labels.get(c.label, LEFT_OUT)) for c in self.categories]
        return replace(self, class_names=list(class_names), records=records, categories=categories, notes=notes)

    def subset(self, count: int, seed: int = 0) -> "Dataset":
        """A random subset of `count` images, chosen by `seed` and kept in their original order."""
        if not 1 <= count <= len(self):
            raise FastdetError(f"cannot draw a subset of {count} images from a set of {len(self)}")
        return self.take(_shuffled(range(len(self)), f"subset {seed}")[:count])

    def split(self, val_fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Disjoint training and validation parts, each with at least one image. Clips stay whole.

        Args:
            val_fraction: The fraction of the images for validation, between 0 and 1.
            seed: The random seed of the split.
        """
        if not 0 < val_fraction < 1:
            raise FastdetError(f"the validation fraction must lie between 0 and 1, not {val_fraction}")
        if len(self) < 2:
            raise FastdetError("cannot hold out validation images from a set of one image")
        wanted = min(max(round(val_fraction * len(self)), 1), len(self) - 1)
        clips: dict[str | int, list[int]] = defaultdict(list)
        for index, record in enumerate(self.records):
            clips[record.clip or index].append(index)
        held_out, whole = list[int](), self
        for clip in _shuffled(clips.values(), f"split {seed}"):
            if len(held_out) + len(clip) / 2 < wanted and len(held_out) + len(clip) < len(self):
                held_out += clip
        if len(clips) == 1:
            held_out = list(range(len(self) - wanted, len(self)))
            reason = "all images are of one clip, so its end is held out, and resembles the rest"
            whole = self.with_notes(Note(reason, self.records[-1].source, wanted))
        held_out = held_out or min(clips.values(), key=len)
        return whole.take(set(range(len(self))) - set(held_out)), whole.take(held_out)

    def take(self, indices: Iterable[int]) -> "Dataset":
        """The images at `indices`, each once and in their original order."""
        chosen = set(indices)
        rest = [record for index, record in enumerate(self.records) if index not in chosen]
        return replace(self, records=[self.records[i] for i in sorted(chosen)], undrawn=self.undrawn + rest)


def pixel_digest(pixels: Tensor) -> str:
    return hashlib.sha256(pixels.contiguous().numpy().data).hexdigest()


def _record(number: int, fields: Mapping[str, Any], classes: int) -> Record:
    where = f"record {number}"
    columns: dict[str, Any] = as_columns(fields, classes, where)
    if not isinstance(image := fields.get("image"), str | PathLike):
        return Record.in_memory(number, as_pixels(image, where), columns)
    return Record(number, Path(image), Path(where), None, **columns)


def _held(pixels: Tensor, seed: int) -> tuple[Tensor, dict[str, np.ndarray]]:
    return pixels.clone(), {}


def _relabelled(fetch: Callable[[int], Any], table: np.ndarray, seed: int) -> tuple[Tensor, dict[str, np.ndarray]]:
    pixels, columns = fetch(seed)
    columns = columns and {**columns, "labels": table[columns["labels"]]}
    return pixels, {name: column[columns["labels"] != LEFT_OUT] for name, column in columns.items()}


def _shuffled(items: Iterable[T], seed: str) -> list[T]:
    # Python promises the same `random()` stream in every version, which it does not for `shuffle`.
    generator = random.Random(seed)
    return sorted(items, key=lambda _: generator.random())
