"""Any map-style torch `Dataset` of `(image, target)` as a fastdet `Dataset`."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from fastdet.data.dataset import Dataset, Record
from fastdet.data.samples import as_columns, as_pixels
from fastdet.errors import FastdetError


def as_dataset(dataset: Any, class_names: Sequence[str] | None = None) -> Dataset:
    """Wraps any map-style `dataset` as the `Dataset` that `train` and `evaluate` use.

    Args:
        dataset: Has a length, and gives `(image, {"boxes": [N, 4], "labels": [N]})` by index. Each item is read once
            here, and again whenever it is used. A `Subset` or `ConcatDataset` of fastdet's own sets is not read.
        class_names: The name of each class, in label order from 0. A set with a `class_names` attribute needs none.
    """
    if (own := _own(dataset)) is not None:
        if class_names is not None and list(class_names) != own.class_names:
            raise FastdetError(f"the data set has the classes {own.class_names}, not {list(class_names)}")
        return own
    if isinstance(dataset, IterableDataset | str) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
        raise FastdetError(f"a data set must have a length and be indexed by number, got a {type(dataset).__name__}")
    if (names := names_of(dataset) if class_names is None else class_names) is None:
        raise FastdetError("this data set does not name its classes: pass class_names")
    items = [_Item(dataset, index, len(names)) for index in range(len(dataset))]
    return Dataset.from_records((Record.in_memory(item.index, *item(0), item) for item in items), names)


def names_of(dataset: Any) -> list[str] | None:
    """The `class_names` of the set, or of those that it is made of."""
    if not isinstance(dataset, Subset | ConcatDataset) or hasattr(dataset, "class_names"):
        return list(dataset.class_names) if hasattr(dataset, "class_names") else None
    parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
    named = [names for part in parts if (names := names_of(part))]
    if different := [names for names in named if names != named[0]]:
        raise FastdetError(f"the joined data sets must have the same classes, got {named[0]} and {different[0]}")
    return named[0] if named else None


def _own(dataset: Any) -> Dataset | None:
    """A set of fastdet's own, if `dataset` only selects or joins such. Their files, ids and crowds then carry over."""
    if type(dataset) is Subset and (whole := _own(dataset.dataset)) is not None:
        return replace(whole, records=[whole.records[index] for index in dataset.indices])
    if type(dataset) is ConcatDataset and names_of(dataset):
        parts = [part for part in map(_own, dataset.datasets) if part is not None]
        if len(parts) == len(dataset.datasets) and all(part.effect is parts[0].effect for part in parts):
            return replace(parts[0], records=[record for part in parts for record in part.records])
    return dataset if isinstance(dataset, Dataset) else None


@dataclass(frozen=True)
class _Item:
    dataset: Any
    index: int
    classes: int

    def __call__(self, seed: int) -> tuple[Tensor, dict[str, np.ndarray]]:
        where = f"item {self.index} of the data set"
        with _seeded(hash((self.index, seed)) % 2**32):
            item = self.dataset[self.index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise FastdetError(f"{where} must be a pair (image, target), got a {type(item).__name__}")
        return as_pixels(item[0], where), as_columns(item[1], self.classes, where)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A set may augment at random by itself. Its boxes must then go with its pixels, and a resumed run must repeat."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
