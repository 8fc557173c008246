"""`fastdet run`: an unchanged program, with its detection libraries patched."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from fastdet.errors import FastdetError

# Whatever follows the program's name is its own.
SETTINGS = {"allow_interspersed_args": False}


def run(
    program: Annotated[str, typer.Argument(help="A Python script, or a command such as yolo or torchrun.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.", show_default=False)] = None,
    module: Annotated[bool, typer.Option("-m", help="The program is a module, as for python -m.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="mmdet, torchvision, transformers or ultralytics. Repeatable."),
    ] = None,
    report: Annotated[bool, typer.Option("--report", help="Lists what was replaced, when the program ends.")] = False,
) -> None:
    """Runs a program with the hot calls of torchvision, MMDetection, Ultralytics and transformers sent to fastdet."""
    from fastdet.patching import installed, startup

    if module:
        command = [sys.executable, "-m", program]
    elif Path(program).is_file() or Path(program, "__main__.py").is_file():
        command = [sys.executable, program]
    elif found := shutil.which(program):
        command = [found]
    else:
        raise FastdetError(f"{program} is no file, and no command on the PATH. For a module, put -m before it")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])),
        "FASTDET_PATCH": " ".join(installed(only or [])),
        "FASTDET_PATCH_REPORT": "1" if report else "",
    }
    os.execve(command[0], [*command, *(arguments or [])], environment)
