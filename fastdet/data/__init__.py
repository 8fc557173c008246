"""Data sets, images, augmentation and fog."""

from fastdet.data.augment import Augmentation, AugmentationName
from fastdet.data.dataset import Dataset, Record, Target
from fastdet.data.images import read_image, write_image

__all__ = ["Augmentation", "AugmentationName", "Dataset", "Record", "Target", "read_image", "write_image"]
