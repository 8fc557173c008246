import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baselines.detectors import baseline_of
from fastdet import models
from harness.checks import Mismatch
from harness.inputs import generated_image
from harness.race import Race
from harness.weights import vary_norms
from harness.workload import batches_of, choose_images

SMALL = {"short_side": 96, "long_side": 160, "neck_channels": 16, "head_channels": 32}


class Namespaces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op.namespace)
        return op(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def cascade():
    torch.manual_seed(0)
    model = vary_norms(models.create("hr-cascade-rcnn-w18", 20, **SMALL)).eval()
    images = choose_images(model, [generated_image(90, 150), generated_image(90, 140)], 1e9, calibrate=True)
    (batch,) = batches_of(model, images, 2)
    return Race(model, torch.float32, batch), batch


def test_the_cascade_agrees_with_its_baseline_under_a_real_load(cascade):
    race, batch = cascade
    row = race.run([batch], seconds=0)
    assert abs(row["candidates"] - 3000) < 30
    assert (row["detections"], row["calls"], row["p95_ms"]) == (100, 5, None)


def test_a_baseline_with_another_network_is_not_timed(cascade, monkeypatch):
    race, batch = cascade
    monkeypatch.setitem(race.baseline.layers.backbone.bn2._buffers, "running_mean", torch.zeros(64))
    with pytest.raises(Mismatch):
        race.check(batch[:1])


def test_a_baseline_with_another_threshold_is_not_timed(cascade, monkeypatch):
    race, batch = cascade
    monkeypatch.setattr(race.baseline, "config", race.config.updated({"nms_iou": 0.3}))
    with pytest.raises(Mismatch):
        race.check(batch[:1])


def test_the_cascade_baseline_calls_no_fastdet_op(cascade):
    race, batch = cascade
    with Namespaces() as mode:
        race.baseline.predict(batch[:1])
    assert "torchvision" in mode.seen and "fastdet" not in mode.seen


@pytest.mark.parametrize("name", ["afe-ssd300", "rmfe-ssd300"])
def test_the_ssd_baselines_call_no_fastdet_op(name):
    with Namespaces() as mode:
        baseline_of(models.create(name)).predict([generated_image(60, 80)])
    assert "torchvision" in mode.seen and "fastdet" not in mode.seen
