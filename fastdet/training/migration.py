"""Runs that fastdet 0.1.0 began. Their record lists no images, but says how they were chosen, and can check a guess."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fastdet.data import DataOptions, Dataset, DataSource
from fastdet.data.formats.layouts import WHOLE
from fastdet.data.identity import digests
from fastdet.data.source import DEFAULT_VAL_FRACTION
from fastdet.errors import FastdetError
from fastdet.training.datasets import open_sets
from fastdet.training.images import Seen, fingerprint, list_of


def first_sets(
    record: Mapping[str, Any],
    path: str,
    split: str | None,
    val_path: str | None,
    val_split: str | None,
    options: DataOptions,
) -> tuple[Dataset, Dataset] | None:
    """The two sets as the run began with them, if these arguments of `open_sets` lead to them."""
    options = replace(options, version=1)

    def held_out(name: str | None) -> tuple[Dataset, Dataset]:
        source = DataSource(path, options)
        return source.draw(source.read(name or source.training_split)).split(DEFAULT_VAL_FRACTION, options.seed)

    # 0.1.0 could take two splits for one folder, and then held out a tenth of that.
    guesses: list[Callable[[], tuple[Dataset, Dataset]]] = [
        lambda: open_sets(path, split, val_path, val_split, options),
        lambda: held_out(split),
        lambda: held_out(WHOLE),
    ]
    for guess in guesses:
        with suppress(FastdetError):
            if fingerprint(*(sets := guess())) == record.get("data"):
                return sets
    return None


def seen_by(record: Mapping[str, Any], path: str, image_folder: str | None) -> Seen | None:
    """What the run saw, from its data where the record says that it was, or else at `path`.

    If that set has changed since, all of its training split counts as trained on. None if it is in neither place.
    """
    origin = record.get("origin") or {}
    options = DataOptions(**{field.name: origin[field.name] for field in fields(DataOptions) if field.name in origin})
    first, split = origin.get("data", path), origin.get("split")
    places = {first: options, path: replace(options, images=image_folder or options.images)}
    for place, chosen in places.items():
        sets = first_sets(record, place, split, origin.get("val_data"), origin.get("val_split"), chosen)
        if sets and sets[0].records[0].image.exists():
            return Seen.from_list(list_of(*sets))
    for place, chosen in places.items():
        with suppress(FastdetError):
            if "data" in origin and Path(place).resolve().name == Path(first).resolve().name:
                source = DataSource(place, chosen)
                return Seen(frozenset(digests(source.read(split or source.training_split))) - {""}, frozenset())
    return None
