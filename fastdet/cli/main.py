"""The `fastdet` command: lists the subcommands and turns a user's mistake into one message."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from fastdet._version import __version__
from fastdet.cli import run
from fastdet.cli.check import check
from fastdet.cli.data import data
from fastdet.cli.dehaze import dehaze, train_dehazer
from fastdet.cli.detect import detect
from fastdet.cli.eval import eval_command
from fastdet.cli.export import export
from fastdet.cli.fog import fog
from fastdet.cli.heatmap import heatmap
from fastdet.cli.info import info
from fastdet.cli.text import echo, printable
from fastdet.cli.train import train
from fastdet.errors import FastdetError
from fastdet.plugins import load_plugins

_LARGE_IMAGE = 500_000_000  # pixels, as in an orthophoto. Pillow warns above this, and refuses twice as many

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        echo(f"fastdet {__version__}")
        raise typer.Exit


@app.callback()
def _fastdet(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Prints the version.")] = False,
) -> None:
    """Fast kernels for object detection, and detectors built on them."""
    load_plugins()


app.command()(info)
app.command()(check)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(train)
app.command()(detect)
app.command("eval")(eval_command)
app.command()(heatmap)
app.command()(export)
app.command()(data)
app.command()(fog)
app.command()(dehaze)
app.command()(train_dehazer)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits. Only a bug keeps its traceback."""
    from PIL import Image

    usual = Image.MAX_IMAGE_PIXELS, warnings.formatwarning
    Image.MAX_IMAGE_PIXELS, warnings.formatwarning = _LARGE_IMAGE, _format_warning
    try:
        app(arguments, prog_name="fastdet")
    except (FastdetError, OSError) as error:
        if os.environ.get("FASTDET_TRACEBACK"):
            raise
        echo(f"Error: {_describe(error)}", err=True)
        sys.exit(1)
    finally:
        Image.MAX_IMAGE_PIXELS, warnings.formatwarning = usual


def _format_warning(message: Warning | str, *place: object, **line: object) -> str:
    return f"Warning: {printable(message)}\n"


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
