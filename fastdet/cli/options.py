"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastdet.errors import FastdetError

if TYPE_CHECKING:
    import torch

    from fastdet.data import DataOptions

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

Dtype = Annotated[
    str,
    typer.Option(
        metavar="float32|float16|bfloat16", help="The model's precision. fp32, fp16 and bf16 are accepted too."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="The device: cpu, cuda or cuda:N. By default the GPU, if there is one.")
]
CHECKPOINT_HELP = "A run's folder, a checkpoint file, or a short name such as ssd300-coco."

Checkpoint = Annotated[str, typer.Argument(help=CHECKPOINT_HELP, show_default=False)]
Data = Annotated[str, typer.Option("--data", metavar="PATH", help="A data set's folder, one annotation file, or demo.")]
Images = Annotated[list[Path], typer.Argument(help="Image files or folders, or demo.", show_default=False)]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Sets a model option, such as nms=linear, nms_iou=0.6 or tile=640. Repeatable.",
    ),
]

Classes = Annotated[
    list[str] | None,
    typer.Option(
        "--classes",
        metavar="A,B",
        help="The classes to keep, in label order. rtts selects the five classes of the RTTS data set.",
    ),
]
Rename = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="OLD=NEW", help="Renames a class, or merges it into another. Repeatable."),
]
Subset = Annotated[int | None, typer.Option("--subset", min=1, help="Uses a random subset of this many images.")]
ValFraction = Annotated[
    float | None,
    typer.Option("--val-fraction", help="Holds out this fraction of the training images for validation."),
]
DataSeed = Annotated[int, typer.Option("--data-seed", help="The random seed of --subset and --val-fraction.")]
ImageFolder = Annotated[
    Path | None, typer.Option("--image-folder", help="The folder of images, if it is not near the annotations.")
]
Format = Annotated[
    str | None,
    typer.Option(
        "--format",
        help="The annotation format: bdd100k, cityscapes, coco, cvat, kitti, labelme, visdrone, voc or yolo. By "
        "default it is detected.",
    ),
]
SkipBadImages = Annotated[
    bool, typer.Option("--skip-bad-images", help="Leaves out images that are missing, unreadable or of the wrong size.")
]

FogBeta = Annotated[
    float | None,
    typer.Option(
        "--fog-beta", help="The fog's attenuation per metre. By default random for each image, from 0.005 to 0.02."
    ),
]
DepthMaps = Annotated[Path | None, typer.Option("--depth", help="A folder of depth maps, each named like its image.")]
Dehaze = Annotated[
    str | None,
    typer.Option(
        "--dehaze",
        metavar="dcp|WEIGHTS",
        help="Dehazes each image first, by the dark channel prior (dcp) or with AOD-Net weights.",
    ),
]


def data_options(
    classes: list[str] | None,
    rename: list[str] | None,
    subset: int | None,
    val_fraction: float | None,
    data_seed: int,
    image_folder: Path | None,
    format: str | None,
    skip_bad_images: bool,
) -> "DataOptions":
    from fastdet.data import DataOptions

    pairs = [[name.strip() for name in pair.split("=", 1)] for pair in _items(rename, marker="=")]
    if bad := [pair for pair in pairs if len(pair) != 2 or not all(pair)]:
        raise FastdetError(f"--rename takes OLD=NEW, not {'='.join(bad[0])!r}")
    folder = str(image_folder.absolute()) if image_folder else None
    names = {pair[0]: pair[1] for pair in pairs}
    return DataOptions(
        tuple(_items(classes)) or None, names, subset, val_fraction, data_seed, folder, format, skip_bad_images
    )


def torch_dtype(name: str) -> "torch.dtype":
    import torch

    if (full := _DTYPES.get(name.lower(), name.lower())) not in _DTYPES.values():
        raise FastdetError(f"--dtype must be one of {', '.join([*_DTYPES.values(), *_DTYPES])}, not {name!r}")
    return getattr(torch, full)


def _items(values: list[str] | None, marker: str = "") -> list[str]:
    """One value is a list with commas. Repeating the option instead lets a name hold a comma."""
    if values and len(values) == 1 and all(marker in item for item in values[0].split(",")):
        values = values[0].split(",")
    return [value.strip() for value in values or [] if value.strip()]
