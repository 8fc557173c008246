import json
import math
import re

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import fastdet
from fastdet import models
from fastdet.dehaze import AODNet
from fastdet.errors import FastdetError
from fastdet.interop.reading import read_checkpoint
from fastdet.training import save_model
from tests.training import toy

NAMES = ["[bold]猫[/bold]", '$x$ "quoted"\n', "1"]


@pytest.fixture
def saved(tmp_path):
    model = models.create(toy.NAME, class_names=NAMES, nms_iou=0.3)
    save_model(model, tmp_path / "model.safetensors", {"momentum": torch.ones(2)})
    return model, tmp_path / "model.safetensors"


def rewrite(path, change):
    """As format 1, which has no checksum to catch the change first."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastdet"]) | {"format": 1}
    del header["checksum"]
    tensors = safetensors.torch.load(path.read_bytes())
    change(header, tensors)
    safetensors.torch.save_file(tensors, path, {"fastdet": json.dumps(header)})


def test_a_checkpoint_alone_rebuilds_the_model_whatever_its_file_is_called(saved):
    model, path = saved
    loaded = fastdet.load(str(path.rename(path.with_name("renamed.pt"))))
    assert (loaded.name, loaded.config, loaded.class_names, loaded.training) == (model.name, model.config, NAMES, False)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_checkpoint_is_refused(saved, kept):
    _, path = saved
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(FastdetError, match=r"model\.safetensors is cut short"):
        fastdet.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format=3), "format 3, newer.*upgrade"),
        (lambda header, _: header.update(format=2), "checksum"),
        (lambda header, _: header.update(format="one"), "damaged"),
        (lambda header, _: header.pop("class_names"), "damaged"),
        (lambda header, _: header.update(class_names=[1, 2, 3]), "damaged"),
        (lambda header, _: header.update(model="yolo"), "cannot build: unknown model"),
        (lambda header, _: header["config"].update(novelty=1), "cannot build: .*novelty"),
        (lambda _, tensors: tensors.pop("head.predictors.0.bias"), "head.predictors.0.bias is missing"),
        (lambda _, tensors: tensors.update({"head.predictors.0.bias": torch.ones(1)}), r"shape \[1\]"),
        (lambda _, tensors: tensors["head.predictors.0.bias"][3].fill_(math.nan), "not finite"),
    ],
)
def test_a_newer_or_altered_checkpoint_is_refused(saved, change, message):
    rewrite(saved[1], change)
    with pytest.raises(FastdetError, match=rf"model\.safetensors .*{message}"):
        fastdet.load(saved[1])


def test_no_flipped_bit_goes_unnoticed(saved):
    _, path = saved
    content, header_end = path.read_bytes(), 8 + int.from_bytes(path.read_bytes()[:8], "little")
    places = [
        *range(0, header_end, 23),
        *range(header_end, len(content), 997),
        content.index(b"0.3") + 2,
        len(content) - 1,
    ]
    for place in places:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << place % 7]) + content[place + 1 :])
        with pytest.raises(FastdetError, match=r"model\.safetensors"):
            fastdet.load(path)


def test_a_flipped_bit_is_noticed_in_torchs_own_files_and_in_a_dehazer(tmp_path):
    torch.save({"weight": torch.ones(5000)}, tmp_path / "a.pth")
    AODNet().save(tmp_path / "aod.safetensors")
    for path, read in ((tmp_path / "a.pth", read_checkpoint), (tmp_path / "aod.safetensors", AODNet.load)):
        read(path)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        with pytest.raises(FastdetError, match="damaged"):
            read(path)


def test_what_is_no_detector_is_refused_by_name(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    for path in (*tmp_path.iterdir(), tmp_path, tmp_path / "missing"):
        with pytest.raises(FastdetError, match=re.escape(str(path))):
            fastdet.load(path)


def test_weights_that_are_not_finite_never_replace_a_checkpoint(saved):
    model, path = saved
    before = path.read_bytes()
    model.backbone.first[1].running_var[5] = math.inf
    with pytest.raises(FastdetError, match="running_var is no longer finite"):
        save_model(model, path)
    assert path.read_bytes() == before
