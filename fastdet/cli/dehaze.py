"""`fastdet dehaze` and `fastdet train-dehazer`."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from fastdet.cli import options
from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import input_images
from fastdet.cli.text import echo
from fastdet.cli.writing import rewrite_images
from fastdet.errors import FastdetError


def dehaze(
    images: options.Images,
    out: Annotated[Path, typer.Option(help="The folder for the dehazed images.")],
    method: Annotated[
        str,
        typer.Option(
            metavar="dcp|WEIGHTS",
            help="dcp for the dark channel prior, or a file of AOD-Net weights from train-dehazer.",
        ),
    ] = "dcp",
    device: options.Device = None,
) -> None:
    """Removes fog from images."""
    from fastdet.dehaze import load_dehazer
    from fastdet.devices import pick_device

    dehazer = load_dehazer(method, pick_device(device))
    rewrite_images(images, input_images(images, out), out, lambda image, _: dehazer([image])[0])


def train_dehazer(
    images: options.Images,
    out: Annotated[Path, typer.Option(help="The file for the weights, such as aod.safetensors.")],
    steps: Annotated[int, typer.Option(min=1, help="The number of training steps. Each uses 8 crops.")] = 1000,
    published: Annotated[
        bool,
        typer.Option(
            "--published", help="Trains the network exactly as published, which does not divide by the airlight."
        ),
    ] = False,
    beta: options.FogBeta = None,
    depth: options.DepthMaps = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="The random seed for the initial weights, the crops and the fog.")
    ] = 0,
    device: options.Device = None,
) -> None:
    """Trains AOD-Net to undo synthetic fog on clear photographs."""
    from fastdet.data import Fog, list_images
    from fastdet.dehaze import train_aod_net
    from fastdet.devices import pick_device
    from fastdet.training.interruption import deferred_interrupts

    if out.exists():
        raise FastdetError(f"{out} exists already; --out names the new file for the weights")
    paths, fog, losses = list_images(images), Fog(beta, depth=depth), []
    fog.count_depth_maps(paths)
    out.parent.mkdir(parents=True, exist_ok=True)
    with ProgressBar() as bar, deferred_interrupts() as stop:
        bar.start("Step", steps)

        def record(loss: float) -> None:
            losses.append(loss)
            bar.update(len(losses))

        network = train_aod_net(
            paths, steps, published=published, fog=fog, seed=seed, device=pick_device(device), on_step=record, stop=stop
        )
        network.save(out)
    echo(f"Wrote {out}. Mean squared error: {losses[0]:.4f} at first, {fmean(losses[-50:]):.4f} at the end")
    if len(losses) < steps:
        echo(f"Stopped after step {len(losses):,} of {steps:,}.")
        raise KeyboardInterrupt
