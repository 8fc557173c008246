"""What every format's reader produces, and how that becomes a data set."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdet.data.dataset import Category, Dataset, Id, Note, Record
from fastdet.errors import FastdetError

Box = tuple[float, float, float, float]

IGNORED, EXCLUDED = -1, -2
"""The labels of the regions in `Record.ignored`, and of those among them that are in `Record.excluded` too."""


class Object(NamedTuple):
    box: Box
    label: int | str  # a name, where the format has no list of classes
    difficult: bool = False
    iscrowd: bool = False
    area: float = 0  # the box's


class Frame(NamedTuple):
    """One image's annotations."""

    id: Id
    image: Path
    source: Path
    size: tuple[int, int] | None
    objects: Sequence[Object] = ()
    clip: str = ""


class Vocabulary:
    """The classes of a format that names them only on its objects, where "Car" among many "car" is a slip."""

    def __init__(self, objects: Iterable[Object], *standards: Sequence[str]) -> None:
        """The first of `standards` that holds every name is the list, so that labels do not depend on the split."""
        uses = Counter(item.label for item in objects if isinstance(item.label, str))
        declared = Counter(_folded(name) for name in {name for names in standards for name in names})
        self._case_sensitive = {
            name for names in standards for name in names if declared[_folded(name)] > 1
        }  # MS and ms
        spellings = {self._key(name): name for name in sorted(uses, key=lambda name: (uses[name], name))}
        fitting = (names for names in standards if spellings.keys() <= set(map(self._key, names)))
        self.names = list(next(fitting, ())) or sorted(spellings.values())
        self._labels = {self._key(name): label for label, name in enumerate(self.names)}

    def _key(self, name: str) -> str:
        # In a set of letters, "a" and "A" are two classes.
        return name if len(name) == 1 or name in self._case_sensitive else _folded(name)

    def label(self, name: str) -> int:
        return self._labels[self._key(name)]


@dataclass
class Collector:
    """Turns a reader's frames into a `Dataset`, leaving out and noting the boxes that cannot be learnt."""

    format: str
    notes: list[Note] = field(default_factory=list)
    bad_images: dict[Path, str] = field(default_factory=dict)

    def note(self, reason: str, file: Path, amount: int = 1) -> None:
        if amount:
            self.notes.append(Note(reason, file, amount))

    def dataset(self, frames: Sequence[Frame], classes: Sequence[str] | Vocabulary, first_id: int = 0) -> Dataset:
        names = classes.names if isinstance(classes, Vocabulary) else classes
        rows = []
        for position, frame in enumerate(frames):
            for box, label, *rest in frame.objects:
                if isinstance(name := label, str) and isinstance(classes, Vocabulary):
                    label = classes.label(name)
                    self.note(f"boxes of class {name!r} read as {names[label]!r}", frame.source, names[label] != name)
                rows.append((position, label, *box, *rest))
        return self.from_table(frames, np.array(rows), names, range(first_id, first_id + len(names)))

    def from_table(
        self, frames: Sequence[Frame], table: np.ndarray, names: Sequence[str], ids: Sequence[Id]
    ) -> Dataset:
        """`table` has a row for each object: its frame's position, label, corners, two flags, and area or 0."""
        table = self._usable(frames, table.reshape(-1, 9).astype(np.float64, copy=False))
        order = np.argsort(table[:, 0].astype(np.int64), kind="stable")
        is_region = (table[:, 1] < 0)[order]
        regions, table = table.take(order[is_region], 0), table.take(order[~is_region], 0)
        boxes, labels = np.ascontiguousarray(table[:, 2:6]), table[:, 1].astype(np.int64)
        difficult, iscrowd = table[:, 6] != 0, table[:, 7] != 0
        area = np.where(table[:, 8] > 0, table[:, 8], (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))
        ends, stops = (np.searchsorted(rows[:, 0], np.arange(len(frames) + 1)).tolist() for rows in (table, regions))
        records, nowhere = [], np.empty((0, 4))
        for i, frame in enumerate(frames):
            own = slice(ends[i], ends[i + 1])
            ignored = regions[stops[i] : stops[i + 1], 2:6] if stops[i] < stops[i + 1] else nowhere
            excluded = ignored[regions[stops[i] : stops[i + 1], 1] == EXCLUDED] if len(ignored) else nowhere
            # Roboflow's augmented copies of one photograph share the name before ".rf.".
            clip = frame.clip or frame.image.name.rpartition(".rf.")[0]
            columns = boxes[own], labels[own], difficult[own], iscrowd[own], area[own]
            records.append(Record(*frame[:4], *columns, ignored, clip, excluded=excluded))
        categories = [Category(key, name, label) for label, (key, name) in enumerate(zip(ids, names, strict=True))]
        records = with_distinct_ids(records)
        return Dataset(self.format, list(names), records, categories, self.notes, bad_images=self.bad_images)

    def _usable(self, frames: Sequence[Frame], table: np.ndarray) -> np.ndarray:
        position, (x1, y1, x2, y2) = table[:, 0].astype(np.int64), table[:, 2:6].T
        if len(table) and self.format != "YOLO" and table[:, 2:6].max() <= 2 and (table[:, 2:6] % 1).any():
            raise FastdetError(
                f"{frames[position[0]].source}: every box lies in its image's first pixels. These look like fractions"
                f" of the image, but {self.format} boxes are in pixels"
            )
        height, width = np.array([frame.size or (math.inf, math.inf) for frame in frames]).reshape(-1, 2)[position].T
        faults = {
            "zero size or inverted": (x2 <= x1) | (y2 <= y1),
            "wholly outside the image": (x2 <= 0) | (y2 <= 0) | (x1 >= width) | (y1 >= height),
        }
        kept = np.ones(len(table), bool)
        for reason, faulty in faults.items():
            for frame, amount in Counter(position[faulty & kept].tolist()).items():
                self.note(f"boxes left out: {reason}", frames[frame].source, amount)
            kept &= ~faulty
        return table if kept.all() else table[kept]


def with_distinct_ids(records: list[Record]) -> list[Record]:
    """Images that would share an id, such as `a/1.jpg` and `b/1.jpg`, take their paths as ids instead."""
    uses = Counter(record.id for record in records)
    return [record if uses[record.id] == 1 else replace(record, id=record.image.as_posix()) for record in records]


def enclosing_box(points: Iterable[Sequence[float]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def turned_box(box: Box, degrees: float) -> Box:
    """The upright box around one that is rotated about its centre."""
    x1, y1, x2, y2 = box
    cos, sin = (abs(round(part(math.radians(degrees)), 12)) for part in (math.cos, math.sin))
    x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    width, height = width * cos + height * sin, width * sin + height * cos
    return (x - width, y - height, x + width, y + height) if degrees else box


def without_repeats(dataset: Dataset) -> Dataset:
    """Each object once. Sorting whole rows is slow, so only those with one weighted sum are compared."""
    records, notes = list(dataset.records), []
    if not records:
        return dataset
    positions = np.repeat(np.arange(len(records)), [len(record.labels) for record in records])
    boxes, labels = (np.concatenate([getattr(record, name) for record in records]) for name in ("boxes", "labels"))
    sums = positions * math.sqrt(11) + labels * math.sqrt(13) + (boxes * np.sqrt([2, 3, 5, 7])).sum(1)
    ordered = np.sort(sums)
    for position in np.unique(positions[np.isin(sums, ordered[1:][ordered[1:] == ordered[:-1]])]):
        record = records[position]
        rows = np.column_stack([record.boxes, record.labels, record.difficult, record.iscrowd, record.area])
        firsts = np.isin(np.arange(len(rows)), np.unique(rows, axis=0, return_index=True)[1])
        if not firsts.all():
            records[position] = record.keep(firsts)
            notes.append(Note("boxes left out: the same as an earlier one", record.source, int((~firsts).sum())))
    return replace(dataset, records=records).with_notes(*notes)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
