"""`fastdet detect`: drawn images and videos, and COCO-style results."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.data import print_remarks
from fastdet.cli.model import Finder
from fastdet.cli.reading import input_files, input_images, raise_on
from fastdet.cli.text import echo
from fastdet.cli.writing import Pictures


def detect(
    checkpoint: options.Checkpoint,
    images: Annotated[list[Path], typer.Argument(help="Images, videos, folders of them, or demo.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The folder for the pictures, videos and detections.json.")],
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="The lowest score that is drawn. It does not filter detections.json.")
    ] = 0.5,
    draw: Annotated[bool, typer.Option(help="Writes pictures and videos with the boxes drawn on them.")] = True,
    assignments: options.Set = None,
    dehaze: options.Dehaze = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Takes the JSON's image and category ids from this data set.")
    ] = None,
    image_folder: options.ImageFolder = None,
    format: options.Format = None,
    device: options.Device = None,
    dtype: options.Dtype = "float32",
) -> None:
    """Finds objects in images and videos. No existing file is overwritten."""
    from fastdet.cli.detect_files import Detection
    from fastdet.cli.json_list import JsonList, encoded
    from fastdet.data import free_path, open_dataset
    from fastdet.data.summary import remarks_on
    from fastdet.evaluation.results import ResultRows
    from fastdet.loading import category_ids

    precision, problems = options.torch_dtype(dtype), list[str]()
    photos, clips = (input_images(images, out), []) if data else input_files(images, out)  # a data set holds no clips
    results, finder = free_path(out / "detections.json"), Finder(checkpoint, assignments, dehaze, device, precision)
    dataset = open_dataset(data, images=image_folder, format=format) if data else None
    print_remarks(remarks_on(dataset) if dataset else [])
    classes = finder.model.class_names, category_ids(checkpoint, finder.model.class_names)
    photo_rows, clip_rows = ResultRows(photos, *classes, dataset, encoded), ResultRows(clips, *classes, text=encoded)
    pictures = Pictures(out, problems)
    out.mkdir(parents=True, exist_ok=True)
    with JsonList(results) as file:
        work = Detection(finder, file, pictures, problems, threshold, draw)
        try:
            if photos:
                work.in_photos(photos, photo_rows)
            for clip in clips:
                work.in_clip(clip, clip_rows)
        finally:
            done = [f"{work.images:,} images"] * bool(photos) + [f"{work.frames:,} frames"] * bool(clips)
            where = " and ".join(done)
            wrote = "" if file.failed else f". Wrote {results}"
            echo(f"{work.confident:,} objects score {threshold:g} or more in {where}{wrote}")
            pictures.say_renamed()
    raise_on(problems)
