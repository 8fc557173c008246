import json
import math
import re

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import fastdet
from fastdet import models
from fastdet.errors import FastdetError
from fastdet.training import save_model
from tests.training import toy

NAMES = ["[bold]猫[/bold]", '$x$ "quoted"\n', "1"]


@pytest.fixture
def saved(tmp_path):
    model = models.create(toy.NAME, class_names=NAMES, nms_iou=0.3)
    save_model(model, tmp_path / "model.safetensors", {"momentum": torch.ones(2)})
    return model, tmp_path / "model.safetensors"


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastdet"])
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
        (lambda header, _: header.update(format=2), "format 2, newer.*upgrade"),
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
