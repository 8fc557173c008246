from typing import NamedTuple

import pytest

from fastdet.cli.main import main
from tests.training import toy


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="module")
def toy_model():
    toy.register()


@pytest.fixture
def cli(capsys):
    """Runs `fastdet ...` in this process. An exception that would reach the user as a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Result(ending.value.code, *capsys.readouterr())

    return run
