"""What a data set holds, what was left out of it, and whether all its images can be read."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastdet.data.classes import listing
from fastdet.data.dataset import Dataset, Note, Record
from fastdet.data.finding import NOT_FOUND
from fastdet.data.images import read_size
from fastdet.errors import FastdetError

_NAMED_PROBLEMS = 10_000
_NAMED_IF_LOST = 3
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
    """What a data set holds, and what is wrong with it.

    Attributes:
        format: The annotation format that it was read from.
        images: The number of images.
        empty_images: The number of images with no box.
        boxes: The number of boxes.
        classes: Each class's name and id, and its numbers of images, boxes, difficult boxes and crowds.
        remarks: What was left out or read in a particular way: each reason, how often, and in which files.
        problems: One message for each image that is missing, unreadable or of another size than its annotation says.
    """

    format: str
    images: int
    empty_images: int
    boxes: int
    classes: list[ClassCount]
    remarks: list[Remark]
    problems: list[str]

    def raise_on_problems(self) -> None:
        """Raises an error that names the images that cannot be used, if there are any."""
        if not self.problems:
            return
        searches = [remark for remark in self.remarks if remark.reason.startswith(NOT_FOUND)]
        named = _NAMED_IF_LOST if searches else _NAMED_PROBLEMS
        lines = self.problems[:named]
        if len(self.problems) > named:
            lines.append(f"and {len(self.problems) - named:,} more")
        lines += [f"{reason[0].upper()}{reason[1:]}: {listing(folders)}" for reason, _, folders in searches]
        if 2 * len(self.problems) > self.images and not searches:
            lines.append("If the images are in another folder, give it with --image-folder.")
        if len(self.problems) < self.images:
            lines.append("--skip-bad-images leaves them out.")
        heading = f"{len(self.problems):,} of {self.images:,} images cannot be used:"
        raise FastdetError("\n  ".join([heading, *lines]))


def without_bad_images(dataset: Dataset) -> Dataset:
    """The set without the images that are missing, unreadable or of the wrong size, which go to its `bad_images`."""
    problems = _problems(dataset.records)
    if len(problems) == len(dataset):
        check_dataset(dataset)
    good = dataset.take(i for i, record in enumerate(dataset.records) if record.image not in problems)
    bad = dataset.bad_images | problems
    return replace(good, bad_images=bad).with_notes(*(Note("images left out: cannot be used", image) for image in bad))


def require_no_bad_images(dataset: Dataset) -> None:
    """Raises if a reader had to leave images out, and then names every other bad image as well."""
    if dataset.bad_images:
        summary, known = summarize(dataset), list(dataset.bad_images.values())
        replace(summary, images=summary.images + len(known), problems=known + summary.problems).raise_on_problems()


def check_dataset(dataset: Dataset) -> Summary:
    """The summary of `dataset`, after decoding every image. Raises an error that names those that cannot be used."""
    summary = summarize(dataset)
    summary.raise_on_problems()
    return summary


def summarize(dataset: Dataset, *, read_images: bool = True) -> Summary:
    """Counts what `dataset` holds. With `read_images` it also decodes every image, to find the `problems`."""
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
        remarks=remarks_on(dataset),
        problems=list(_problems(records).values()) if read_images else [],
    )


def remarks_on(dataset: Dataset) -> list[Remark]:
    elsewhere = {record.source for record in dataset.undrawn} - {record.source for record in dataset.records}
    amounts: dict[str, dict[Path, int]] = defaultdict(lambda: defaultdict(int))
    for note in dataset.notes:
        if note.file not in elsewhere:
            amounts[note.reason][note.file] += note.amount
    return [Remark(reason, sum(files.values()), list(files)) for reason, files in amounts.items()]


def _problems(records: list[Record]) -> dict[Path, str]:
    chunks = (records[start : start + _CHUNK] for start in range(0, len(records), _CHUNK))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Pillow decodes without the interpreter's lock
        return dict(problem for problems in pool.map(_check_images, chunks) for problem in problems)


def _check_images(records: list[Record]) -> list[tuple[Path, str]]:
    problems = []
    for record in (record for record in records if not record.fetch):
        try:
            record.require_size(read_size(record.image, verify=True))
        except FastdetError as error:
            problems.append((record.image, str(error)))
    return problems
