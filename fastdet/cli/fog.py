"""`fastdet fog`: foggy copies of images."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.reading import input_images
from fastdet.cli.text import echo
from fastdet.cli.writing import rewrite_images


def fog(
    images: options.Images,
    out: Annotated[Path, typer.Option(help="The folder for the foggy images.")],
    beta: options.FogBeta = None,
    airlight: Annotated[
        float | None, typer.Option(help="The fog's brightness. By default random for each image, from 0.7 to 1.")
    ] = None,
    depth: options.DepthMaps = None,
    seed: Annotated[int, typer.Option(help="The random seed of the fog, combined with each image's name.")] = 0,
) -> None:
    """Adds fog to images by the atmospheric scattering model."""
    from fastdet.data import Fog

    effect, paths = Fog(beta, airlight=airlight, seed=seed, depth=depth), input_images(images, out)
    if stand_ins := len(paths) - effect.count_depth_maps(paths):
        echo(f"{stand_ins:,} images have no depth map: taking 150 m at the top, falling to 30 m at the bottom")
    rewrite_images(images, paths, out, effect)
