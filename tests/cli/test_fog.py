"""`fog`, `dehaze` and `train-dehazer`."""

import signal

import pytest
import torch

from fastdet.data import Fog, read_image
from fastdet.dehaze import AODNet, load_dehazer
from tests.data.samples import picture, write


def test_fog_is_the_librarys_and_spares_its_input(cli, tmp_path):
    image = picture(tmp_path / "a.png")
    clear = read_image(image)
    result = cli("fog", image, "--out", tmp_path, "--seed", 3)
    assert result.code == 0 and "Wrote a.png as a-2.png" in result.out
    assert torch.equal(read_image(image), clear)
    assert torch.equal(read_image(tmp_path / "a-2.png"), Fog(seed=3)(clear, image))


@pytest.mark.parametrize("flags", [[], ["--published"]])
def test_dehaze_with_the_default_and_with_trained_weights(cli, tmp_path, flags):
    image, weights = picture(tmp_path / "a.png"), tmp_path / "new/aod.safetensors"
    assert cli("train-dehazer", image, "--out", weights, "--steps", 1, "--device", "cpu", *flags).code == 0
    assert AODNet.load(weights).published == bool(flags)
    assert "exists already" in cli("train-dehazer", image, "--out", weights).err
    for name, method, options in (("a.png", "dcp", []), ("a-2.png", weights, ["--method", weights])):
        assert cli("dehaze", image, "--out", tmp_path / "out", "--device", "cpu", *options).code == 0
        assert torch.equal(read_image(tmp_path / "out" / name), load_dehazer(method)([read_image(image)])[0])


def test_ctrl_c_keeps_the_dehazers_weights(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fastdet.cli.progress.ProgressBar.update", lambda *_: signal.raise_signal(signal.SIGINT))
    result = cli("train-dehazer", picture(tmp_path / "a.png"), "--out", tmp_path / "aod.safetensors", "--device", "cpu")
    assert result.code == 130 and "after step 1 of 1,000" in result.out
    assert load_dehazer(tmp_path / "aod.safetensors")([read_image(tmp_path / "a.png")])[0].dtype == torch.uint8


def test_a_broken_image_fails_the_command_but_not_the_others(cli, tmp_path):
    write(tmp_path / "in/a.jpg", "broken")
    picture(tmp_path / "in/b.jpg")
    result = cli("fog", tmp_path / "in", "--out", tmp_path / "out")
    assert result.code == 1 and "a.jpg: not an image" in result.err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fog", "a.png", "--out", "a.png"], "needs a folder"),
        (["fog", "a.png", "--out", "out", "--fog-beta", "-1"], "beta must be"),
        (["fog", "a.png", "--out", "out", "--depth", "gone"], "not a folder of depth maps"),
        (["dehaze", "a.png", "--out", "out", "--method", "aod"], "train-dehazer"),
    ],
)
def test_a_mistake_gets_one_message(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(picture(tmp_path / "a.png").parent)
    result = cli(*arguments)
    assert result.code == 1 and message in result.err
