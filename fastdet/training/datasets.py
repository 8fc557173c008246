"""The two data sets of a run."""

from collections import Counter
from dataclasses import replace

from fastdet.data import DataOptions, Dataset, DataSource, open_evaluation_set, open_training_sets
from fastdet.data.classes import align_classes
from fastdet.data.dataset import Note
from fastdet.data.identity import digest
from fastdet.data.source import DEFAULT_VAL_FRACTION, without_images_of
from fastdet.errors import FastdetError


def open_sets(
    path: str, split: str | None, val_path: str | None, val_split: str | None, options: DataOptions
) -> tuple[Dataset, Dataset]:
    """Training and validation sets with the same classes, from one data set or, with `val_path`, from two."""
    if val_path is None:
        train_set, val_set = open_training_sets(path, split, val_split, options)
    elif options.val_fraction is not None:
        raise FastdetError("give --val-data or --val-fraction, not both")
    else:
        source = DataSource(path, options)
        train_set = source.open(split or source.training_split)
        val_set = open_evaluation_set(val_path, val_split, replace(options, subset=None, images=None, format=None))
        val_set = align_classes(val_set, train_set.class_names)
    if val_split:
        return train_set, val_set
    if (unseen := _without_copies(without_images_of(val_set, train_set), train_set)).records:
        return train_set, unseen
    note = Note("every validation image is trained on, so a tenth is held out instead", val_set.records[0].source)
    return train_set.with_notes(note).split(DEFAULT_VAL_FRACTION, options.seed)


def _without_copies(val_set: Dataset, train_set: Dataset) -> Dataset:
    """Without copies of training images. What training itself repeats, such as a blank frame, stays."""
    train_sizes, val_sizes = (
        [record.image.stat().st_size if record.image.is_file() else 0 for record in dataset.records]
        for dataset in (train_set, val_set)
    )
    alike = set(train_sizes) & set(val_sizes) - {0}
    trained = Counter(digest(r.image) for r, size in zip(train_set.records, train_sizes, strict=True) if size in alike)
    copies = {
        i: r.image for i, r in enumerate(val_set.records) if val_sizes[i] in alike and trained[digest(r.image)] == 1
    }
    notes = [Note("validation images left out: copies of training images", image) for image in copies.values()]
    return val_set.take(set(range(len(val_set))) - copies.keys()).with_notes(*notes)
