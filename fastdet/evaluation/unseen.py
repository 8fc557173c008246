"""Choosing the images to score a trained detector on."""

from collections.abc import Set
from contextlib import suppress

from fastdet.data.dataset import Dataset, pixel_digest
from fastdet.data.identity import DIGEST_LENGTH, digests
from fastdet.data.source import DataSource
from fastdet.errors import FastdetError

BY_PIXELS = "0" * DIGEST_LENGTH
"""Among a run's digests, this says that some are of pixels, because its images were no files."""


def known_digests(dataset: Dataset, known: Set[str]) -> list[str]:
    """Each image's digest, of the kind by which a run with the `known` ones may have seen it."""
    found = digests(dataset)
    for index, digest in enumerate(found) if BY_PIXELS in known else ():
        with suppress(FastdetError):  # scoring names every bad image
            found[index] = digest if digest in known else pixel_digest(dataset.image(index))[:DIGEST_LENGTH]
    return found


def unseen_images(source: DataSource, trained: Set[str]) -> tuple[str, Dataset, int]:
    """A split's name, its images whose digests are not in `trained`, and how many it loses.

    The split is the first of val and test that keeps half of its images or more, or else the whole set.
    """
    drawn = source.options.val_fraction is not None
    *preferred, last = source.evaluation_splits()
    for name in [*preferred, last]:
        whole = source.open(name) if drawn else source.read(name)
        unseen = whole.take(i for i, digest in enumerate(known_digests(whole, trained)) if digest not in trained)
        if 2 * len(unseen) >= len(whole) or (name == last and unseen.records):
            return name, unseen if drawn else source.usable(source.draw(unseen)), len(whole) - len(unseen)
    raise FastdetError(
        f"the run trained on every one of these images of {source.name}. Give other images,"
        " or name a split with --split to score it all the same"
    )
