"""`fastdet run`: an unchanged program, with its detection libraries patched."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fastdet.errors import FastdetError

# Whatever follows the program's name is its own.
SETTINGS = {"allow_interspersed_args": False}
# Python ignores these two, and a program that it starts would inherit that.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def run(
    program: Annotated[str, typer.Argument(help="A script, or a command such as yolo or torchrun.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The program's own arguments.", show_default=False)
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Runs the program as a module, like python -m.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIBRARY",
            help="Patches only this library: mmdet, torchvision, transformers or ultralytics. Repeatable.",
        ),
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="At the end, tells which calls ran on fastdet, and why the others did not.")
    ] = False,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify",
            help="Runs each call on both fastdet and the library, uses the library's result, and reports how they "
            "compare.",
        ),
    ] = False,
) -> None:
    """Runs a program with fastdet's ops patched into torchvision, MMDetection, Ultralytics and transformers."""
    from fastdet.patching import LIBRARIES, installed, startup
    from fastdet.patching.report import describe_folder
    from fastdet.patching.usage import FOLDER_VARIABLE

    command = [*([sys.executable, "-m", program] if module else _command(program)), *(arguments or [])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])),
        "FASTDET_PATCH": " ".join(installed(only) if only else LIBRARIES),
        **({"FASTDET_PATCH_VERIFY": "1"} if verify else {}),
    }
    if not (report or verify):
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    with tempfile.TemporaryDirectory(prefix="fastdet-report-", ignore_cleanup_errors=True) as folder:
        status = _supervise(command, {**environment, FOLDER_VARIABLE: folder})
        typer.echo(describe_folder(Path(folder)), err=True)
    _exit_like(status)


def _command(program: str) -> list[str]:
    """A Python script runs on this Python. Any other file runs as its first line or its format says."""
    path = Path(program)
    if (path / "__main__.py").is_file():
        return [sys.executable, program]
    if not path.is_file():
        if found := shutil.which(program):
            return [found]
        raise FastdetError(f"{program} is no file, and no command on the PATH. For a module, put -m before it")
    with path.open("rb") as file:
        first_line = file.readline(4096)
    if first_line.startswith(b"\x7fELF"):
        return [os.path.abspath(program)]
    if first_line.startswith(b"#!") and path.suffix not in (".py", ".pyz") and first_line[2:].strip():
        interpreter, *option = os.fsdecode(first_line[2:]).strip().split(maxsplit=1)
        if not (found := shutil.which(interpreter)):
            raise FastdetError(f"{program} names {interpreter} in its first line, and there is no such program")
        return [found, *option, program]
    return ["/bin/sh" if path.suffix == ".sh" else sys.executable, program]


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """Runs the program to its end, passes on the signals that are meant for it, and returns its wait status."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the status would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.posix_spawn(command[0], command, environment, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON)
    while True:
        received = signal.sigtimedwait(awaited, 1)  # another thread, as a plugin may start, can take SIGCHLD
        if received and received.si_signo in _FORWARDED and received.si_pid:  # a terminal signals the program itself
            os.kill(child, received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return status


def _exit_like(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        if number in _FORWARDED:  # a shell stops a loop only if its command died of the signal
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)
        raise typer.Exit(128 + number)
    raise typer.Exit(os.WEXITSTATUS(status))
