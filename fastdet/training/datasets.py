"""The two data sets of a run."""

from dataclasses import replace

from fastdet.data import DataOptions, Dataset, DataSource, open_evaluation_set, open_training_sets
from fastdet.data.classes import align_classes
from fastdet.errors import FastdetError


def open_sets(
    path: str, split: str | None, val_path: str | None, val_split: str | None, options: DataOptions
) -> tuple[Dataset, Dataset]:
    """Training and validation sets with the same classes, from one data set or, with `val_path`, from two."""
    if val_path is None:
        return open_training_sets(path, split, val_split, options)
    if options.val_fraction is not None:
        raise FastdetError("give --val-data or --val-fraction, not both")
    source = DataSource(path, options)
    train_set = source.open(split or source.training_split)
    val_set = open_evaluation_set(val_path, val_split, replace(options, subset=None, images=None))
    return train_set, align_classes(val_set, train_set.class_names)
