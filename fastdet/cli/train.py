"""`fastdet train`: trains a detector into a folder."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.text import echo
from fastdet.errors import FastdetError


def train(
    model: Annotated[str, typer.Argument(help="The model, such as afe-ssd300, rmfe-ssd300 or hr-cascade-rcnn-w18.")],
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The run's folder. An existing run is never overwritten.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="quick|full|paper",
            help="The training recipe. By default full on a GPU or for a large data set, and otherwise quick.",
        ),
    ] = None,
    weights: Annotated[str | None, typer.Option(help=f"The detector to fine-tune. {options.CHECKPOINT_HELP}")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resumes the run in --out from its last checkpoint.")
    ] = False,
    steps: Annotated[int | None, typer.Option(help="The run's length in optimiser steps.")] = None,
    epochs: Annotated[float | None, typer.Option(help="The run's length in passes over the data.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Images per step, over all processes.")] = None,
    accumulate: Annotated[
        int | None, typer.Option(help="Gradient accumulation: splits each batch into this many passes.")
    ] = None,
    lr: Annotated[float | None, typer.Option(help="The learning rate.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="The random seed for the initial weights, the data order and the augmentation.")
    ] = None,
    pretrained: Annotated[
        bool | None, typer.Option(help="Starts the backbone from ImageNet weights. On by default.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="auto|fp32|bf16|fp16",
            help="The training precision. The default, auto, uses half precision only on tensor cores.",
        ),
    ] = None,
    fog: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Adds synthetic fog to this fraction of the training images.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="The number of data loader processes.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Sets any training setting or model option. Repeatable."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="The split to train on. By default train.")] = None,
    val_split: Annotated[
        str | None,
        typer.Option(
            help="The split to validate on. By default val, or a held-out tenth of the images if there is none."
        ),
    ] = None,
    val_data: Annotated[str | None, typer.Option(metavar="PATH", help="Validates on another data set.")] = None,
    classes: options.Classes = None,
    rename: options.Rename = None,
    subset: options.Subset = None,
    val_fraction: options.ValFraction = None,
    data_seed: options.DataSeed = 0,
    image_folder: options.ImageFolder = None,
    format: options.Format = None,
    skip_bad_images: options.SkipBadImages = False,
    device: options.Device = None,
) -> None:
    """Trains a detector. For several GPUs or machines, start it as torchrun -m fastdet train."""
    from fastdet import load, training
    from fastdet.cli.train_report import TrainingReport
    from fastdet.fields import parse_assignments
    from fastdet.loading import seen_images
    from fastdet.training.datasets import open_sets
    from fastdet.training.folder import RunFolder
    from fastdet.training.migration import options_to_resume

    flags = {"steps": steps, "epochs": epochs, "batch_size": batch_size, "accumulate": accumulate, "lr": lr}
    more = {"seed": seed, "pretrained": pretrained, "precision": precision, "fog": fog, "workers": workers}
    given = {name: value for name, value in (flags | more).items() if value is not None}
    overrides = parse_assignments(assignments or [])
    if twice := given.keys() & overrides.keys():
        raise FastdetError(f"{min(twice)} is given twice, by its own option and by --set")
    selection = options.data_options(
        classes, rename, subset, val_fraction, data_seed, image_folder, format, skip_bad_images
    )
    origin = {"data": data, "split": split, "val_data": val_data, "val_split": val_split, "weights": weights}
    folder = RunFolder(out)
    chosen = options_to_resume(folder.read_record(), selection) if resume and folder.record.exists() else selection
    sets = open_sets(data, split, val_data, val_split, chosen)
    weights = None if resume and folder.last.exists() else weights
    seen = seen_images(weights, data, selection.images) if weights else None
    with TrainingReport() as report:
        training.train(
            model,
            *sets,
            out,
            recipe=recipe,
            overrides={**overrides, **given},
            weights=load(weights) if weights else None,
            resume=resume,
            device=device,
            reporter=report,
            origin=origin | asdict(selection),
            inherited=seen.trained if seen else (),
        )
    if os.environ.get("RANK", "0") == "0":
        echo(f"Finished. {out} stands for {folder.checkpoint()}")
