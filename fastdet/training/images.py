"""Which images a run trains and validates on. Its folder lists them, and its checkpoints hold their digests."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fastdet.data import Dataset
from fastdet.data.classes import align_classes
from fastdet.data.identity import DIGEST_LENGTH, digests
from fastdet.evaluation.unseen import BY_PIXELS


class Seen(NamedTuple):
    """The digests of the images that shaped a checkpoint's weights, and of those that chose among checkpoints."""

    trained: frozenset[str]
    validated: frozenset[str]

    @classmethod
    def from_list(cls, listed: Mapping[str, Any]) -> "Seen":
        trained, validated = (frozenset(digest for digest, _ in listed[side]) for side in ("train", "validation"))
        return cls(trained | frozenset(listed["inherited"]), validated)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Seen":
        texts = header["trained_on"], header["validated_on"]
        return cls(*(frozenset(re.findall("." * DIGEST_LENGTH, text)) for text in texts))

    def for_header(self) -> dict[str, str]:
        return {"trained_on": "".join(sorted(self.trained)), "validated_on": "".join(sorted(self.validated))}


def list_of(train_set: Dataset, val_set: Dataset, inherited: Iterable[str] = ()) -> dict[str, Any]:
    """The content of `images.json`."""
    sides = {"train": train_set, "validation": val_set}
    listed = {
        side: [[digest, str(record.image)] for digest, record in zip(digests(dataset), dataset.records, strict=True)]
        for side, dataset in sides.items()
    }
    skipped = {str(image): problem for dataset in sides.values() for image, problem in dataset.bad_images.items()}
    by_pixels = [BY_PIXELS] * any(record.digest for dataset in sides.values() for record in dataset.records)
    return {**listed, "skipped": skipped, "inherited": sorted({*inherited, *by_pixels})}


def as_listed(
    listed: Mapping[str, Any], run: Mapping[str, Any], train_set: Dataset, val_set: Dataset
) -> tuple[Dataset, Dataset]:
    """The run's own two sets with its classes, as far as these hold its images, whatever has been added to them.

    If the record of the `run` says that it was migrated, today's draws may also have left some of its images behind.
    """
    names = {Path(path).name for side in ("train", "validation") for _, path in listed[side]}
    undrawn = [*train_set.undrawn, *val_set.undrawn] if run.get("migrated") else []
    offered = dict.fromkeys([*train_set.records, *val_set.records, *undrawn])
    candidates, pool = replace(train_set, records=[r for r in offered if r.image.name in names]), defaultdict(list)
    for digest, record in zip(digests(candidates), candidates.records, strict=True):
        pool[digest, record.image.name].append(record)

    def recorded(side: str, dataset: Dataset) -> Dataset:
        matches = (pool[digest, Path(path).name] for digest, path in listed[side])
        own = replace(dataset, records=[records.pop(0) for records in matches if records])
        return align_classes(own, run["class_names"]) if run.get("migrated") else own

    return recorded("train", train_set), recorded("validation", val_set)


def fingerprint(train_set: Dataset, val_set: Dataset) -> dict[str, Any]:
    """Follows the annotations and the images' names, but not where they lie, so that a run can move."""
    digest = hashlib.sha256(json.dumps(train_set.class_names).encode())
    for record in (*train_set.records, *val_set.records):
        digest.update(json.dumps(record.image.name).encode())
        digest.update(record.boxes.tobytes() + record.labels.tobytes() + record.iscrowd.tobytes())
    return {"train_images": len(train_set), "val_images": len(val_set), "sha256": digest.hexdigest()}
