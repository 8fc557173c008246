"""What a data set holds, what was left out of it, and whether all its images can be read."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastdet.data.dataset import Dataset, Record
from fastdet.data.images import read_size
from fastdet.errors import FastdetError

_NAMED_PROBLEMS = 10
_CHUNK = 64


class ClassCount(NamedTuple):
    name: str
    id: int | str
    images: int
    boxes: int
    difficult: int
    crowds: int


class Remark(NamedTuple):
    """All the notes that share a reason."""

    reason: str
    amount: int
    files: list[Path]


@dataclass(frozen=True)
class Summary:
    format: str
    images: int
    empty_images: int
    boxes: int
    classes: list[ClassCount]
    remarks: list[Remark]
    problems: list[str]
    """One message for each image that is missing, unreadable or of another size than its annotation says."""

    def raise_on_problems(self) -> None:
        if self.problems:
            more = len(self.problems) - _NAMED_PROBLEMS
            lines = self.problems[:_NAMED_PROBLEMS] + ([f"and {more:,} more"] if more > 0 else [])
            if len(self.problems) == self.images:
                lines.append("If the images are in another folder, give it with --image-folder.")
            heading = f"{len(self.problems):,} of {self.images:,} images cannot be used:"
            raise FastdetError("\n  ".join([heading, *lines]))


def check_dataset(dataset: Dataset) -> Summary:
    """The set's summary, after decoding every image. Raises an error that names the images that cannot be used."""
    summary = summarize(dataset)
    summary.raise_on_problems()
    return summary


def summarize(dataset: Dataset, *, read_images: bool = True) -> Summary:
    records = dataset.records
    counts = np.zeros((4, len(dataset.class_names)), np.int64)
    for record in records:
        counts[0, record.labels] += 1  # once for each class, however often it is repeated
        for row, labels in enumerate((record.labels, record.labels[record.difficult], record.labels[record.iscrowd])):
            np.add.at(counts[row + 1], labels, 1)
    columns = zip(dataset.class_names, dataset.category_ids, *counts.tolist(), strict=True)
    return Summary(
        format=dataset.format,
        images=len(records),
        empty_images=sum(len(record.labels) == 0 for record in records),
        boxes=int(counts[1].sum()),
        classes=[ClassCount(*column) for column in columns],
        remarks=_remarks(dataset),
        problems=_problems(records) if read_images else [],
    )


def _remarks(dataset: Dataset) -> list[Remark]:
    elsewhere = {record.source for record in dataset.undrawn} - {record.source for record in dataset.records}
    amounts: dict[str, dict[Path, int]] = defaultdict(lambda: defaultdict(int))
    for note in dataset.notes:
        if note.file not in elsewhere:
            amounts[note.reason][note.file] += note.amount
    return [Remark(reason, sum(files.values()), list(files)) for reason, files in amounts.items()]


def _problems(records: list[Record]) -> list[str]:
    chunks = (records[start : start + _CHUNK] for start in range(0, len(records), _CHUNK))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Pillow decodes without the interpreter's lock
        return [problem for problems in pool.map(_check_images, chunks) for problem in problems]


def _check_images(records: list[Record]) -> list[str]:
    problems = []
    for record in records:
        try:
            record.require_size(read_size(record.image, verify=True))
        except FastdetError as error:
            problems.append(str(error))
    return problems
