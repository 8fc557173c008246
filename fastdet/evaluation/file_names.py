"""Which image of a data set a results file means by a `file_name`. The same name in another folder is another image."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fastdet.data.dataset import Record
from fastdet.data.folders import image_stem, is_generic, parts, split_kind, split_word
from fastdet.data.identity import digest
from fastdet.errors import FastdetError
from fastdet.files import fold


def match_files(names: Sequence[str], records: Sequence[Record]) -> dict[str, int]:
    """The position of the record that each name means, for the names that mean one."""
    by_stem = defaultdict(list)
    for position, record in enumerate(records):
        by_stem[fold(record.image.stem)].append(position)
    claims = defaultdict(list)
    for name in names:
        namesakes = by_stem.get(fold(image_stem("".join(parts(name)[-1:]))), [])
        fits = {position: fit for position in namesakes if (fit := _fit(name, records[position]))}
        best = [position for position, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1:
            raise FastdetError(f"the image {name} could be either {records[best[0]].image} or {records[best[1]].image}")
        if best:
            claims[best[0]].append((-fits[best[0]], name))
    for position, rivals in claims.items():
        rivals.sort()
        if len(rivals) > 1 and rivals[0][0] == rivals[1][0]:
            raise FastdetError(f"both {rivals[0][1]} and {rivals[1][1]} could be the image {records[position].image}")
    return {rivals[0][1]: position for position, rivals in claims.items()}


def _fit(name: str, record: Record) -> float:
    """How well the name matches the record's image. It is 0 for no match."""
    if os.path.isfile(name) and record.image.is_file():
        if os.path.samefile(name, record.image):
            return float("inf")
        if digest(Path(name)) != digest(record.image):
            return 0
        return 0.5 + _shared_end(parts(fold(name)), parts(fold(str(record.image))))  # a copy
    own = record.image
    if not own.exists() and own.is_relative_to(record.source.parent):  # only the annotation's own name is known
        own = own.relative_to(record.source.parent)
    theirs, ours = (parts(fold(path))[:-1] for path in (name, str(own)))
    shared = _shared_end(theirs, ours)
    # One path ends with the other, or they share a folder that says more than "images".
    fits = shared == min(len(theirs), len(ours)) or any(
        split_kind(step) or not is_generic(step) for step in theirs[len(theirs) - shared :]
    )
    splits = {split_kind(split_word(*words) or "") for words in (theirs[-1:], ours[-1:] or [record.source.stem])}
    return (fits and not {"train", "val"} <= splits) * (1 + shared + (parts(name)[-1] == record.image.name) / 4)


def _shared_end(first: list[str], second: list[str]) -> int:
    pairs = zip(first[::-1], second[::-1], strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
