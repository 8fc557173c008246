import json
from typing import NamedTuple

import pytest
import torch

from fastdet import models
from fastdet.cli.main import main
from fastdet.training import save_model
from tests.training import toy


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="module")
def toy_model():
    toy.register()


@pytest.fixture(scope="module")
def untrained(tmp_path_factory, toy_model):
    """A checkpoint that finds many objects in any image, none of them confidently."""
    path = tmp_path_factory.mktemp("untrained") / "model.safetensors"
    torch.manual_seed(0)
    save_model(models.create(toy.NAME, class_names=["circle", "square", "triangle"]), path)
    return path


@pytest.fixture
def cli(capsys):
    """Runs `fastdet ...` in this process. An exception that would reach the user as a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Result(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def train(cli, tmp_path):
    def run(data, *options, out=tmp_path / "run"):
        result = cli("train", toy.NAME, "--data", data, "--out", out, "--steps", 2, "--workers", 0, *options)
        assert result.code == 0, result.err
        return out

    return run


@pytest.fixture
def score(cli):
    def run(checkpoint, data, *options):
        result = cli("eval", checkpoint, "--data", data, "--json", *options)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run
