"""Choosing the images to score a trained detector on."""

from collections.abc import Set

from fastdet.data.dataset import Dataset
from fastdet.data.identity import digests
from fastdet.data.source import DataSource
from fastdet.errors import FastdetError


def unseen_images(source: DataSource, trained: Set[str]) -> tuple[str, Dataset, int]:
    """A split's name, its images whose digests are not in `trained`, and how many it loses.

    The split is the first of val and test that keeps half of its images or more, or else the whole set.
    """
    drawn = source.options.val_fraction is not None
    *preferred, last = source.evaluation_splits()
    for name in [*preferred, last]:
        whole = source.open(name) if drawn else source.read(name)
        unseen = whole.take(i for i, digest in enumerate(digests(whole)) if digest not in trained)
        if 2 * len(unseen) >= len(whole) or (name == last and unseen.records):
            return name, unseen if drawn else source.usable(source.draw(unseen)), len(whole) - len(unseen)
    raise FastdetError(
        f"the run trained on every one of these images of {source.name}. Give other images,"
        " or name a split with --split to score it all the same"
    )
