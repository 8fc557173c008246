"""`fastdet heatmap`: where a model's layers are most active."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.reading import ReadableImages, input_images, raise_on
from fastdet.cli.text import echo
from fastdet.cli.writing import Pictures


def heatmap(
    checkpoint: options.Checkpoint,
    images: options.Images,
    out: Annotated[Path, typer.Option(help="The folder for the pictures, named IMAGE-LAYER.")],
    layer: Annotated[
        list[str] | None,
        typer.Option(
            help="The layer to draw: a backbone's stageN, HRNet's branchN or a pyramid's levelN. Repeatable. By "
            "default all."
        ),
    ] = None,
    opacity: Annotated[float, typer.Option(min=0, max=1, help="The opacity of the heat map, from 0 to 1.")] = 0.5,
    device: options.Device = None,
) -> None:
    """Draws the activations of backbone stages and pyramid levels over images. No existing file is overwritten."""
    from fastdet import load
    from fastdet.models import draw_heat_map, heat_maps

    paths, model, problems = input_images(images, out), load(checkpoint, device), list[str]()
    reader, pictures = ReadableImages(paths, problems, model), Pictures(out, problems)
    for image in reader:
        path = reader.paths[-1]
        for name, heat in heat_maps(model, image, layer).items():
            pictures.write(draw_heat_map(image, heat, opacity), path.with_stem(f"{path.stem}-{name}"))
    echo(f"Wrote {pictures.written:,} heat maps to {out}")
    pictures.say_renamed()
    raise_on(problems)
