"""`fastdet detect`: drawn images and COCO-style results."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import ReadableImages


def detect(
    checkpoint: options.Checkpoint,
    images: options.Images,
    out: Annotated[Path, typer.Option(help="The folder for the pictures and detections.json.")],
    threshold: Annotated[float, typer.Option(min=0, max=1, help="The least score drawn. The JSON holds all.")] = 0.5,
    draw: Annotated[bool, typer.Option(help="Writes the pictures.")] = True,
    dehaze: options.Dehaze = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Takes the JSON's image and category ids from this data set.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Finds objects in images. No existing file is overwritten."""
    from fastdet.data import free_path, list_images, open_dataset, output_paths, write_image
    from fastdet.dehaze import load_dehazer
    from fastdet.drawing import draw_detections
    from fastdet.evaluation import coco_results
    from fastdet.files import write_atomically
    from fastdet.loading import category_ids, load
    from fastdet.training.validation import no_detections, predict_each

    paths = list_images(images)
    pictures = dict(zip(paths, output_paths(paths, out), strict=True))
    model = load(checkpoint, device).optimize()
    names, dehazer = model.class_names, load_dehazer(dehaze, model.device) if dehaze else None
    ids, dataset = category_ids(checkpoint, names), open_dataset(data) if data else None
    coco_results(no_detections(len(paths)), paths, names, dataset=dataset)  # fails now for images that the set lacks
    out.mkdir(parents=True, exist_ok=True)
    reader, detections = ReadableImages(paths), []
    with ProgressBar() as bar:
        bar.start("Image", len(paths))
        for index, (image, found) in enumerate(predict_each(model.predict, reader, dehazer)):
            detections.append(found)
            if draw:
                write_image(draw_detections(image, found, names, threshold), pictures[reader.paths[index]])
            bar.update(index + 1)
    rows = coco_results(detections, reader.paths, names, category_ids=ids, dataset=dataset)
    results = free_path(out / "detections.json")
    write_atomically(results, json.dumps(rows).encode())
    confident = sum(row["score"] >= threshold for row in rows)
    typer.echo(f"{confident:,} objects score {threshold:g} or more in {len(detections):,} images. Wrote {results}")
    reader.raise_on_problems()
