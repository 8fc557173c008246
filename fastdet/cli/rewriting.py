"""The loop of the commands that turn each image into another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import track

from fastdet.errors import FastdetError

if TYPE_CHECKING:
    from torch import Tensor


def rewrite_images(images: Sequence[Path], out: Path, change: Callable[["Tensor", Path], "Tensor"]) -> None:
    """Writes each changed image to `out`. One that cannot be read does not stop the rest, but fails the command."""
    from fastdet.data import output_paths, read_image, write_image

    console, problems = Console(stderr=True), []
    jobs = list(zip(images, output_paths(images, out), strict=True))
    for path, destination in track(jobs, console=console, transient=True, disable=not console.is_terminal):
        try:
            changed = change(read_image(path), path)
        except FastdetError as error:
            problems.append(str(error))
        else:
            write_image(changed, destination)
    typer.echo(f"Wrote {len(images) - len(problems):,} of {len(images):,} images to {out}")
    if problems:
        raise FastdetError("\n".join(problems))
