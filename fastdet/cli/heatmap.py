"""`fastdet heatmap`: where a model's layers are most active."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.reading import ReadableImages


def heatmap(
    checkpoint: options.Checkpoint,
    images: options.Images,
    out: Annotated[Path, typer.Option(help="The folder for the pictures, named IMAGE-LAYER.")],
    layer: Annotated[
        list[str] | None,
        typer.Option(help="A backbone's stageN, HRNet's branchN or a pyramid's levelN. Repeatable. By default all."),
    ] = None,
    opacity: Annotated[float, typer.Option(min=0, max=1, help="How much the colours cover the image.")] = 0.5,
    device: options.Device = None,
) -> None:
    """Draws the activations of backbone stages and pyramid levels over images. No existing file is overwritten."""
    from fastdet import load
    from fastdet.data import list_images, output_paths, write_image
    from fastdet.models import draw_heat_map, heat_maps

    reader, model, written = ReadableImages(list_images(images)), load(checkpoint, device), 0
    for image in reader:
        heats, path = heat_maps(model, image, layer), reader.paths[-1]
        pictures = output_paths([path.with_stem(f"{path.stem}-{name}") for name in heats], out)
        for heat, picture in zip(heats.values(), pictures, strict=True):
            write_image(draw_heat_map(image, heat, opacity), picture)
        written += len(pictures)
    typer.echo(f"Wrote {written:,} heat maps to {out}")
    reader.raise_on_problems()
