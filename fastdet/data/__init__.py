"""Data sets, images, videos, augmentation and fog.

`FORMATS` names the annotation formats that `open_dataset` reads. For each there is also a function, such as `open_coco`
or `open_voc`, which is `open_dataset` with that `format`. `Target` is the dict that `Record.target` returns.
"""

from fastdet.data.adapting import as_dataset
from fastdet.data.augment import Augmentation, AugmentationName
from fastdet.data.classes import match_classes
from fastdet.data.dataset import Dataset, Record, Target
from fastdet.data.fog import Fog, add_fog
from fastdet.data.formats import FORMATS
from fastdet.data.images import read_image
from fastdet.data.paths import list_images
from fastdet.data.source import (
    DataOptions,
    DataSource,
    open_bdd100k,
    open_cityscapes,
    open_coco,
    open_cvat,
    open_dataset,
    open_evaluation_set,
    open_kitti,
    open_labelme,
    open_training_sets,
    open_visdrone,
    open_voc,
    open_yolo,
)
from fastdet.data.summary import Summary, check_dataset, summarize
from fastdet.data.video import Frame, read_frames
from fastdet.outputs import free_path, output_paths, write_image

__all__ = [
    "FORMATS",
    "Augmentation",
    "AugmentationName",
    "DataOptions",
    "DataSource",
    "Dataset",
    "Fog",
    "Frame",
    "Record",
    "Summary",
    "Target",
    "add_fog",
    "as_dataset",
    "check_dataset",
    "free_path",
    "list_images",
    "match_classes",
    "open_bdd100k",
    "open_cityscapes",
    "open_coco",
    "open_cvat",
    "open_dataset",
    "open_evaluation_set",
    "open_kitti",
    "open_labelme",
    "open_training_sets",
    "open_visdrone",
    "open_voc",
    "open_yolo",
    "output_paths",
    "read_frames",
    "read_image",
    "summarize",
    "write_image",
]
