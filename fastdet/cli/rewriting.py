"""The loop of the commands that turn each image into another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import ReadableImages

if TYPE_CHECKING:
    from torch import Tensor


def rewrite_images(images: Sequence[Path], out: Path, change: Callable[["Tensor", Path], "Tensor"]) -> None:
    """Writes each changed image to `out`. One that cannot be read does not stop the rest, but fails the command."""
    from fastdet.data import output_paths, write_image

    destinations, reader = dict(zip(images, output_paths(images, out), strict=True)), ReadableImages(images)
    with ProgressBar() as bar:
        bar.start("Image", len(images))
        for image in reader:
            write_image(change(image, reader.paths[-1]), destinations[reader.paths[-1]])
            bar.update(len(reader.paths))
    typer.echo(f"Wrote {len(reader.paths):,} of {len(images):,} images to {out}")
    reader.raise_on_problems()
