"""`fastdet detect`: drawn images and COCO-style results."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.data import print_remarks
from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import ReadableImages, input_images
from fastdet.cli.writing import Pictures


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
    image_folder: options.ImageFolder = None,
    format: options.Format = None,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
) -> None:
    """Finds objects in images. No existing file is overwritten."""
    from fastdet.data import free_path, open_dataset
    from fastdet.data.summary import remarks_on
    from fastdet.dehaze import load_dehazer
    from fastdet.drawing import draw_detections
    from fastdet.evaluation.results import ResultRows
    from fastdet.files import JsonList
    from fastdet.inference.batching import predict_each
    from fastdet.loading import category_ids, load

    precision, paths, results = (
        options.torch_dtype(dtype),
        input_images(images, out),
        free_path(out / "detections.json"),
    )
    model = load(checkpoint, device).optimize(precision)
    names, dehazer = model.class_names, load_dehazer(dehaze, model.device) if dehaze else None
    dataset = open_dataset(data, images=image_folder, format=format) if data else None
    print_remarks(remarks_on(dataset) if dataset else [])
    rows, reader = (
        ResultRows(paths, names, category_ids(checkpoint, names), dataset),
        ReadableImages(paths, model.config.pixel_range),
    )
    pictures, confident, done = Pictures(images, out, reader.problems), 0, 0
    out.mkdir(parents=True, exist_ok=True)
    try:
        with JsonList(results) as file, ProgressBar() as bar:
            bar.start("Image", len(paths))
            for image, found in predict_each(model.predict, reader, dehazer):
                path = reader.paths[done]
                file.extend(own := rows.of(found, path))
                confident, done = confident + sum(row["score"] >= threshold for row in own), done + 1
                if draw:
                    pictures.write(draw_detections(image, found, names, threshold), path)
                bar.update(done)
    finally:
        if results.exists():
            typer.echo(f"{confident:,} objects score {threshold:g} or more in {done:,} images. Wrote {results}")
        pictures.say_renamed()
    reader.raise_on_problems()
