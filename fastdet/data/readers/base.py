"""What every format's reader produces."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdet.data.dataset import Category, Dataset, Id, Note, Record

WHOLE = "all"
"""The name of the split that holds every image."""


class Layout(NamedTuple):
    """A recognised data set: a reader for each of its splits. A set without splits has only `WHOLE`."""

    splits: Mapping[str, Callable[[], Dataset]]
    default_classes: Sequence[str] | None = None


class Object(NamedTuple):
    box: tuple[float, float, float, float]
    label: int
    difficult: bool = False
    iscrowd: bool = False
    area: float | None = None


@dataclass
class Collector:
    """Gathers a reader's images into a `Dataset`, leaving out and noting the boxes that cannot be learnt."""

    records: list[Record] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def add(self, id: Id, image: Path, source: Path, size: tuple[int, int] | None, objects: Iterable[Object]) -> None:
        kept = []
        for item in objects:
            x1, y1, x2, y2 = item.box
            if x2 <= x1 or y2 <= y1:
                self.note("boxes left out: zero size or inverted", source)
            elif x2 <= 0 or y2 <= 0 or (size and (x1 >= size[1] or y1 >= size[0])):
                self.note("boxes left out: wholly outside the image", source)
            else:
                kept.append(item if item.area else item._replace(area=(x2 - x1) * (y2 - y1)))
        boxes, labels, difficult, iscrowd, area = zip(*kept, strict=True) if kept else [()] * 5
        self.records.append(
            Record(
                id,
                image,
                source,
                size,
                np.array(boxes or np.empty((0, 4)), np.float64),
                np.array(labels, np.int64),
                np.array(difficult, bool),
                np.array(iscrowd, bool),
                np.array(area, np.float64),
            )
        )

    def note(self, reason: str, file: Path, amount: int = 1) -> None:
        self.notes.append(Note(reason, file, amount))

    def dataset(self, format: str, class_names: Sequence[str], ids: Sequence[Id] | None = None) -> Dataset:
        """The finished set. Without `ids`, a class's id is its label."""
        categories = [Category(ids[label] if ids else label, name, label) for label, name in enumerate(class_names)]
        return Dataset(format, list(class_names), with_distinct_ids(self.records), categories, self.notes)


def with_distinct_ids(records: list[Record]) -> list[Record]:
    """Images that would share an id, such as `a/1.jpg` and `b/1.jpg`, take their paths as ids instead."""
    uses = Counter(record.id for record in records)
    return [record if uses[record.id] == 1 else replace(record, id=record.image.as_posix()) for record in records]


class Vocabulary:
    """The classes of a format that names them only on its objects, where "Car" among many "car" is a slip."""

    def __init__(self, names: Iterable[str], order: Sequence[str] = ()) -> None:
        uses = Counter(names)
        spellings = {self._key(name): name for name in sorted(uses, key=lambda name: (uses[name], name))}
        self.names = [*order, *sorted(spellings[key] for key in spellings.keys() - map(self._key, order))]
        self._labels = {self._key(name): label for label, name in enumerate(self.names)}

    @staticmethod
    def _key(name: str) -> str:
        # In a set of letters, "a" and "A" are two classes.
        return name if len(name) == 1 else unicodedata.normalize("NFKC", name).casefold()

    def label(self, name: str, source: Path, collector: Collector) -> int:
        label = self._labels[self._key(name)]
        if self.names[label] != name:
            collector.note(f"boxes of class {name!r} read as {self.names[label]!r}", source)
        return label
