"""`fastdet eval`: the average precision of a detector, or of a file of detections."""

import json
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from fastdet.cli import options
from fastdet.cli.data import print_remarks
from fastdet.cli.model import Finder
from fastdet.cli.overlap import decoded_ahead
from fastdet.cli.progress import ProgressBar
from fastdet.cli.text import echo
from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor

    from fastdet.data import Dataset, DataSource, Record
    from fastdet.models import DetectorConfig


def eval_command(
    data: options.Data,
    checkpoint: Annotated[str | None, typer.Argument(help=options.CHECKPOINT_HELP, show_default=False)] = None,
    split: Annotated[
        str | None,
        typer.Option(help="The split to score. By default val, test or all, without the model's training images."),
    ] = None,
    detections: Annotated[
        Path | None, typer.Option(help="Scores these COCO-style results instead of a checkpoint; needs no images.")
    ] = None,
    assignments: options.Set = None,
    iou: Annotated[float, typer.Option(help="The IoU threshold of the two VOC metrics.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Prints JSON instead of the table.")] = False,
    plots: Annotated[Path | None, typer.Option(help="A folder for precision-recall curves and AP bars.")] = None,
    fog: Annotated[bool, typer.Option("--fog", help="Adds synthetic fog to every image.")] = False,
    seed: Annotated[int, typer.Option(help="The random seed of the fog, combined with each image's name.")] = 0,
    fog_beta: options.FogBeta = None,
    depth: options.DepthMaps = None,
    dehaze: options.Dehaze = None,
    classes: options.Classes = None,
    rename: options.Rename = None,
    subset: options.Subset = None,
    val_fraction: options.ValFraction = None,
    data_seed: options.DataSeed = 0,
    image_folder: options.ImageFolder = None,
    format: options.Format = None,
    skip_bad_images: options.SkipBadImages = False,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
) -> None:
    """Scores a detector on a data set, by COCO's rules and the VOC devkit's."""
    from fastdet.data import DataSource, Fog
    from fastdet.data.summary import remarks_on
    from fastdet.evaluation import evaluate, evaluation_table, read_results, save_plots
    from fastdet.outputs import mark_as_output

    precision, fog = options.torch_dtype(dtype), fog or fog_beta is not None or depth is not None
    if (checkpoint is None) == (detections is None):
        raise FastdetError("give either a checkpoint or --detections")
    if detections and (fog or dehaze):
        raise FastdetError("fog and --dehaze change the images, which --detections does not read; give a checkpoint")
    if detections and assignments:
        raise FastdetError("--set changes the model, which --detections does not run; give a checkpoint")
    selection = options.data_options(
        classes, rename, subset, val_fraction, data_seed, image_folder, format, skip_bad_images
    )
    dataset, choice = _choose(DataSource(data, selection), split, checkpoint)
    print_remarks(remarks_on(dataset))
    if fog:
        effect = Fog(fog_beta, seed=seed, depth=depth)
        stand_ins = len(dataset) - effect.count_depth_maps(record.image for record in dataset.records)
        if depth and stand_ins:
            echo(f"{stand_ins:,} images have no depth map, and get the stand-in's fog.", err=True)
        dataset = dataset.with_effect(effect)
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
    if detections:
        found, names = read_results(detections, dataset), None
    else:
        found, names = _detect(Finder(str(checkpoint), assignments, dehaze, device, precision), dataset, iou)
    evaluation = evaluate(dataset, found, iou, class_names=names, by_size=True)
    if as_json:
        echo(json.dumps(choice | evaluation.to_dict(), indent=2))
    else:
        Console(highlight=False).print(evaluation_table(evaluation))
        echo(_describe(choice, len(dataset), checkpoint is not None))
    for path in save_plots(evaluation, plots) if plots else []:
        mark_as_output(path, finished=True)
        echo(f"Wrote {path}", err=True)


def _choose(source: "DataSource", split: str | None, checkpoint: str | None) -> tuple["Dataset", dict[str, Any]]:
    """The images to score, and what the output says about them."""
    from fastdet.evaluation.unseen import known_digests, unseen_images
    from fastdet.loading import seen_images

    seen = seen_images(checkpoint, source.name, source.options.images) if checkpoint else None
    if seen and not split:
        name, dataset, left_out = unseen_images(source, seen.trained)
    else:
        name = split or source.evaluation_splits()[0]
        dataset, left_out = source.open(name), 0
    own = known_digests(dataset, seen.trained | seen.validated) if seen else []
    return dataset, {
        "split": name,
        "trained_on": sum(digest in seen.trained for digest in own) if seen else None,
        "validated_on": sum(digest in seen.validated for digest in own) if seen else None,
        "left_out_as_trained_on": left_out,
        **({"files": [str(record.image) for record in dataset.records]} if left_out else {}),
    }


def _describe(choice: dict[str, Any], images: int, of_checkpoint: bool) -> str:
    from fastdet.data.classes import listing

    lines = [f"Scored {images:,} images of the split {choice['split']!r}."]
    if choice["left_out_as_trained_on"]:
        lines.append(f"They are those that the run never trained on: {listing(choice['files'], 5)}.")
        lines.append(f"{choice['left_out_as_trained_on']:,} others were trained on, and are left out.")
    elif choice["trained_on"] is not None:
        lines.append(f"The run trained on {choice['trained_on'] or 'none'} of them.")
    elif of_checkpoint:
        lines.append("Nothing records which images the checkpoint was trained on.")
    if choice["validated_on"]:
        lines.append(f"It validated on {choice['validated_on']:,} of them.")
    return "\n".join(lines)


def _detect(finder: Finder, dataset: "Dataset", iou: float) -> tuple[list[dict[str, "Tensor"]], list[str]]:
    """The detections in each image, and the model's class names."""
    from fastdet.evaluation import evaluate
    from fastdet.training.validation import no_detections

    model = finder.model
    dataset = replace(dataset, pixel_range=model.config.pixel_range)
    # Whatever would stop the scoring, such as no class in common or a missing image, should come before the work.
    evaluate(dataset, no_detections(len(dataset)), iou, class_names=model.class_names, coco=False)
    _check_headers(dataset)
    _warn_if_too_dense(dataset, model.config)
    detections = []
    with ProgressBar() as bar:
        bar.start("Image", len(dataset))
        for index, (image, found) in enumerate(finder.each(_images(dataset))):
            finder.advise(dataset.records[index].image, image)
            detections.append(found)
            bar.update(index + 1)
    return detections, model.class_names


def _check_headers(dataset: "Dataset") -> None:
    """Decoding every image beforehand would take a GPU longer than the work itself."""
    from fastdet.data.images import read_size

    with _naming_every_bad_image(dataset):
        for record in dataset.records:
            record.require_size(read_size(record.image))


def _images(dataset: "Dataset") -> Iterator["Tensor"]:
    futures = decoded_ahead(dataset.image, range(len(dataset)), lambda index: math.prod(dataset.records[index].size))
    with _naming_every_bad_image(dataset), closing(futures):
        for future in futures:
            yield future.result()


@contextmanager
def _naming_every_bad_image(dataset: "Dataset") -> Iterator[None]:
    from fastdet.data import check_dataset

    try:
        yield
    except FastdetError:
        check_dataset(dataset)
        raise


def _warn_if_too_dense(dataset: "Dataset", config: "DetectorConfig") -> None:
    from fastdet.evaluation.coco import detection_cap

    densest = max(_most_in_a_view(record, config) for record in dataset.records)
    if densest > config.max_detections:
        echo(
            f"{'A tile' if config.tile else 'An image'} holds {densest:,} objects, and this model's max_detections is "
            f"{config.max_detections:,}. To raise it: --set max_detections={detection_cap(densest)}",
            err=True,
        )


def _most_in_a_view(record: "Record", config: "DetectorConfig") -> int:
    from fastdet.inference.windows import grid

    if not config.tile or len(record.labels) <= config.max_detections:
        return len(record.labels)
    centres = (record.boxes[:, :2] + record.boxes[:, 2:]) / 2
    tiles = grid(*record.size, config.tile, config.tile_overlap)
    return max(int(((centres >= tile[:2]) & (centres < tile[2:])).all(1).sum()) for tile in tiles)
