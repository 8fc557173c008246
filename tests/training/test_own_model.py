"""A family from outside the package, exactly as the docs show it, on a plain torch Dataset."""

import importlib
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastdet
from fastdet import models, training
from fastdet.errors import FastdetError
from fastdet.evaluation import evaluate
from fastdet.models import registry
from tests.test_docs import ROOT, examples
from tests.training import toy

NAMES = ["red", "green"]


class Squares(torch.utils.data.Dataset):
    """Draws a new square on every call, as a set with its own augmentation does."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        x, y, image = random.randrange(40), int(torch.randint(40, ())), torch.zeros(3, 64, 64)
        image[index % 2, y : y + 22, x : x + 22] = 1
        return image, {"boxes": torch.tensor([[x, y, x + 22, y + 22]]), "labels": torch.tensor([index % 2])}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The docs' family as an installed package that has not been imported."""
    site = tmp_path / "site"
    (info := site / "tiny_detectors-1.dist-info").mkdir(parents=True)
    (site / "tiny_family.py").write_text(examples(ROOT / "docs/models/your-own.md")[1])
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny-detectors\nVersion: 1\n")
    (info / "top_level.txt").write_text("tiny_family\n")
    (info / "entry_points.txt").write_text("[fastdet.models]\ntiny = tiny_family\n")
    monkeypatch.syspath_prepend(site)
    forget()
    yield site
    forget()


def forget():
    sys.modules.pop("tiny_family", None)
    registry.MODELS.pop("tiny", None)


def train(model, out, steps=4, **arguments):
    overrides = {"steps": steps, "lr": 0.01, "workers": 0, "views": 0, "augmentation": "none"}
    return training.train(model, Squares(), Squares(), out, overrides=overrides, device="cpu", **arguments)


def test_it_trains_resumes_loads_optimises_and_exports(package, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    importlib.import_module("tiny_family")
    train("tiny", tmp_path / "unbroken", 80, class_names=NAMES)
    with pytest.raises(KeyboardInterrupt):
        train("tiny", tmp_path / "run", 80, class_names=NAMES, reporter=toy.At(7, lambda: signal.raise_signal(2)))
    train("tiny", tmp_path / "run", 80, class_names=NAMES, resume=True)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")

    model, batch = fastdet.load(tmp_path / "run"), Squares()[1][0][None]
    assert model.class_names == NAMES and evaluate(Squares(), model.optimize()).ap50 > 0.9
    assert_close(model.optimize()(batch).scores, model(batch).scores, atol=1e-4, rtol=0)
    fastdet.interop.export_onnx(model, tmp_path / "tiny.onnx")
    scores = onnxruntime.InferenceSession(tmp_path / "tiny.onnx").run(["scores"], {"images": batch.numpy()})[0]
    assert_close(torch.from_numpy(scores), model(batch).scores, atol=1e-4, rtol=0)


def test_a_model_object_trains_in_place_with_its_own_options_and_resumes(package, tmp_path):
    importlib.import_module("tiny_family")

    def fresh():
        torch.manual_seed(1)
        return models.create("tiny", class_names=NAMES, width=8, nms="linear")

    model = fresh()
    assert train(model, tmp_path / "unbroken") is model and model.config == fresh().config
    assert not torch.equal(model.head.predictors[0].weight, fresh().head.predictors[0].weight)
    with pytest.raises(KeyboardInterrupt):
        train(fresh(), tmp_path / "run", reporter=toy.At(1, lambda: signal.raise_signal(2)))
    with pytest.raises(FastdetError, match="other options"):
        train(fresh().with_options(nms="hard"), tmp_path / "run", resume=True)
    assert_close(train(fresh(), tmp_path / "run", resume=True).state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(FastdetError, match="with_options"):
        train(fresh(), tmp_path / "other", class_names=["a", "b"])
    with pytest.raises(FastdetError, match="got a Linear"):
        train(nn.Linear(1, 1), tmp_path / "other")


def test_a_checkpoint_imports_nothing_and_the_command_line_finds_the_entry_point(package, tmp_path):
    from fastdet.cli.main import main

    importlib.import_module("tiny_family")
    models.save_model(models.create("tiny", 2), path := tmp_path / "tiny.safetensors")
    forget()
    with pytest.raises(FastdetError, match="install the package 'tiny-detectors' and import 'tiny_family'"):
        fastdet.load(path)
    assert "tiny_family" not in sys.modules
    fastdet.data.write_image(torch.zeros(3, 20, 20, dtype=torch.uint8), tmp_path / "a.png")
    with pytest.raises(SystemExit, match="0"):
        main(["detect", str(path), str(tmp_path / "a.png"), "--out", str(tmp_path / "found"), "--device", "cpu"])


def test_a_broken_plugin_is_named_and_stops_nothing(package):
    from fastdet.plugins import load_plugins

    (package / "tiny_family.py").write_text("import absent_library")
    with pytest.warns(UserWarning, match="tiny_family.*absent_library"):
        load_plugins()


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda model: setattr(model, "name", "mine"), "no model has that name"),
        (lambda model: model.backbone.first.__setitem__(2, nn.SiLU()), "backbone.first.2"),
        (lambda model: model.backbone.first.__setitem__(0, nn.Conv2d(3, 16, 3, 1, 1, bias=False)), "backbone.first.0"),
        (lambda model: setattr(model, "extra", nn.Linear(1, 1)), "extra"),
        (lambda model: setattr(model, "__class__", type("Mine", (toy.Toy,), {})), "class"),
    ],
)
def test_a_model_that_could_not_be_loaded_is_neither_saved_nor_trained(tmp_path, change, part):
    model = models.create(toy.NAME, class_names=NAMES)
    models.save_model(nn.SyncBatchNorm.convert_sync_batchnorm(model), tmp_path / "fine.safetensors")
    change(model)
    for attempt in (lambda: models.save_model(model, tmp_path / "a"), lambda: train(model, tmp_path / "run")):
        with pytest.raises(FastdetError, match=f"could not be loaded again.*{part}.*register"):
            attempt()
    assert [path.name for path in tmp_path.iterdir()] == ["fine.safetensors"]


def test_a_name_cannot_be_taken_by_another_class():
    with pytest.raises(FastdetError, match="'ssd300' is taken"):
        models.register("ssd300", toy.Toy, toy.ToyConfig())


def test_the_docs_loop_runs_under_torchrun(tmp_path):
    loop = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/your-own-data.md").read_text(), re.DOTALL | re.MULTILINE)[-1]
    assert len(loop.splitlines()) < 30
    prelude = "from tests.training import toy\ntoy.register()\n"
    (tmp_path / "loop.py").write_text(prelude + loop.replace('"afe-ssd300"', "toy.NAME"))
    run = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [*run, "--nproc-per-node", "2", "loop.py"], cwd=tmp_path, env=environment, text=True
    )
    for rank in range(2):
        first, *_, last = map(float, re.findall(rf"rank {rank}, epoch \d: (\d+\.\d\d)", output))
        assert last < first
    assert fastdet.load(Path(tmp_path, "model.safetensors")).name == toy.NAME
