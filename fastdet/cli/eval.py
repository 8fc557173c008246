"""`fastdet eval`: the average precision of a detector, or of a file of detections."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from fastdet.cli import options
from fastdet.cli.progress import ProgressBar
from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor

    from fastdet.data import Dataset


def eval_command(
    data: options.Data,
    checkpoint: Annotated[str | None, typer.Argument(help=options.CHECKPOINT_HELP, show_default=False)] = None,
    split: Annotated[str | None, typer.Option(help="By default val, or else test, or else every image.")] = None,
    detections: Annotated[
        Path | None, typer.Option(help="Scores these COCO-style results instead of a checkpoint; needs no images.")
    ] = None,
    iou: Annotated[float, typer.Option(help="The overlap that the two VOC figures ask for.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Prints JSON instead of the table.")] = False,
    plots: Annotated[Path | None, typer.Option(help="A folder for precision-recall curves and AP bars.")] = None,
    fog: Annotated[bool, typer.Option("--fog", help="Adds synthetic fog to every image.")] = False,
    seed: Annotated[int, typer.Option(help="With an image's name, fixes its fog.")] = 0,
    fog_beta: options.FogBeta = None,
    depth: options.DepthMaps = None,
    dehaze: options.Dehaze = None,
    classes: options.Classes = None,
    rename: options.Rename = None,
    subset: options.Subset = None,
    val_fraction: options.ValFraction = None,
    data_seed: options.DataSeed = 0,
    image_folder: options.ImageFolder = None,
    device: options.Device = None,
) -> None:
    """Scores a detector on a data set, by COCO's rules and the VOC devkit's."""
    from fastdet.data import Fog, open_evaluation_set
    from fastdet.evaluation import evaluate, evaluation_table, read_results, save_plots

    fog = fog or fog_beta is not None or depth is not None
    if (checkpoint is None) == (detections is None):
        raise FastdetError("give either a checkpoint or --detections")
    if detections and (fog or dehaze):
        raise FastdetError("fog and --dehaze change the images, which --detections does not read; give a checkpoint")
    selection = options.data_options(classes, rename, subset, val_fraction, data_seed, image_folder)
    dataset = open_evaluation_set(data, split, selection)
    if fog:
        effect = Fog(fog_beta, seed=seed, depth=depth)
        effect.count_depth_maps(record.image for record in dataset.records)
        dataset = dataset.with_effect(effect)
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
    if detections:
        found, names = read_results(detections, dataset), None
    else:
        found, names = _detect(str(checkpoint), dataset, iou, dehaze, device)
    evaluation = evaluate(dataset, found, iou, class_names=names, by_size=True)
    if as_json:
        typer.echo(json.dumps(evaluation.to_dict(), indent=2))
    else:
        Console(highlight=False).print(evaluation_table(evaluation))
    for path in save_plots(evaluation, plots) if plots else []:
        typer.echo(f"Wrote {path}", err=True)


def _detect(
    checkpoint: str, dataset: "Dataset", iou: float, dehaze: str | None, device: str | None
) -> tuple[list[dict[str, "Tensor"]], list[str]]:
    """The detections in each image, and the model's class names."""
    from fastdet import load
    from fastdet.data import check_dataset
    from fastdet.dehaze import load_dehazer
    from fastdet.evaluation import evaluate
    from fastdet.training.validation import no_detections, predict_each

    model = load(checkpoint, device).optimize()
    dehazer = load_dehazer(dehaze, model.device) if dehaze else None
    # Whatever would stop the scoring, such as no class in common or a missing image, should come before the work.
    evaluate(dataset, no_detections(len(dataset)), iou, class_names=model.class_names, coco=False)
    check_dataset(dataset)
    detections = []
    with ProgressBar() as bar:
        bar.start("Image", len(dataset))
        for _, found in predict_each(model.predict, (dataset[index][0] for index in range(len(dataset))), dehazer):
            detections.append(found)
            bar.update(len(detections))
    return detections, model.class_names
