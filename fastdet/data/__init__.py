"""Data sets, images, augmentation and fog."""

from fastdet.data.augment import Augmentation, AugmentationName
from fastdet.data.classes import match_classes
from fastdet.data.dataset import Dataset, Record, Target
from fastdet.data.fog import Fog, add_fog
from fastdet.data.images import read_image, write_image
from fastdet.data.paths import free_path, list_images, output_paths
from fastdet.data.source import DataOptions, DataSource, open_dataset, open_evaluation_set, open_training_sets
from fastdet.data.summary import Summary, check_dataset, summarize

__all__ = [
    "Augmentation",
    "AugmentationName",
    "DataOptions",
    "DataSource",
    "Dataset",
    "Fog",
    "Record",
    "Summary",
    "Target",
    "add_fog",
    "check_dataset",
    "free_path",
    "list_images",
    "match_classes",
    "open_dataset",
    "open_evaluation_set",
    "open_training_sets",
    "output_paths",
    "read_image",
    "summarize",
    "write_image",
]
