import argparse
import textwrap
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import fastdet
from fastdet.errors import FastdetError
from fastdet.interop.reading import read_checkpoint

WEIGHTS = {"layer.weight": torch.arange(6.0).view(2, 3)}


class Touches:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS,
        {"state_dict": WEIGHTS, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        {"model": WEIGHTS, "args": argparse.Namespace(lr=0.1), "epoch": 3},
        {"state_dict": WEIGHTS, "meta": {"best": np.float64(0.4), "history": np.arange(3.0)}},
        {"module._orig_mod.layer.weight": WEIGHTS["layer.weight"]},
    ],
    ids=["bare", "state_dict", "torchvision's trainer", "numpy", "wrapped"],
)
def test_finds_the_weights_as_people_save_them(tmp_path, content, zipped):
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_checkpoint(tmp_path / "a.pth").weights, WEIGHTS)


def test_reads_safetensors(tmp_path):
    safetensors.torch.save_file(WEIGHTS, tmp_path / "a.safetensors")
    torch.testing.assert_close(read_checkpoint(tmp_path / "a.safetensors").weights, WEIGHTS)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, zipped):
    content = {"state_dict": WEIGHTS, "meta": Touches(tmp_path / "ran")}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(FastdetError, match="extract its weights"):
        fastdet.load(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_protocol_that_cannot_be_vetted_gets_the_advice(tmp_path):
    torch.save(WEIGHTS, tmp_path / "a.pth", pickle_protocol=4)
    with pytest.raises(FastdetError, match="extract its weights"):
        read_checkpoint(tmp_path / "a.pth")


def test_the_stand_ins_do_not_outlive_the_read(tmp_path):
    torch.save({"model": WEIGHTS, "args": argparse.Namespace()}, tmp_path / "a.pth")
    before = set(torch.serialization.get_safe_globals())
    read_checkpoint(tmp_path / "a.pth")
    assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: {"model": net}, lambda net: {"state_dict": net.state_dict(), "at": Path()}]
)
def test_the_advice_for_a_pickled_object_works(tmp_path, monkeypatch, wrap):
    monkeypatch.chdir(tmp_path)
    network = torch.nn.Linear(2, 2)
    torch.save(wrap(network), "it's.pth")
    with pytest.raises(FastdetError, match="pickled Python object") as refusal:
        read_checkpoint(Path("it's.pth"))
    exec(textwrap.dedent(str(refusal.value).partition("\n")[2]), {"torch": torch})
    torch.testing.assert_close(read_checkpoint(Path("weights.pth")).weights, network.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_a_truncated_file_is_named(tmp_path, zipped, share):
    path = tmp_path / "cut.pth"
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(FastdetError, match=r"cut\.pth.*(cut short|truncated)"):
        fastdet.load(path)


@pytest.mark.parametrize("text", ["<html>Not Found</html>", "class_names: [cat]\nnc: 1\n", "version https://git-lfs"])
def test_a_text_file_is_no_checkpoint(tmp_path, text):
    (tmp_path / "a.pth").write_text(text)
    with pytest.raises(FastdetError, match="not a PyTorch checkpoint"):
        read_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [(WEIGHTS, "begin with layer.weight"), ({"epoch": 3}, "no tensors"), (torch.ones(2), "holds a Tensor")],
)
def test_another_model_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(FastdetError, match=message):
        fastdet.load(tmp_path / "a.pth")
