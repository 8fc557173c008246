"""The step as a CUDA graph: on a GPU where there is one, and on a stand-in."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from fastdet import models
from fastdet.errors import FastdetError
from fastdet.training import Collate, Settings, TrainingStep, run, trainer
from fastdet.training.trainer import Inputs, Trainer
from harness.traffic import StepTraffic
from tests.models import small
from tests.models.gpu_path import gpu_path
from tests.training import toy

CASCADE = "hr-cascade-rcnn-w18"


@pytest.fixture(params=["stand-in", "cuda"])
def device(request, monkeypatch):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in_gpu")
        for module in (trainer, run):
            monkeypatch.setattr(module, "has_graphs", lambda _: True)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return torch.device("cuda", 0)


def inputs(step, height, width, device, images=2):
    batch = torch.rand(images, 3, height, width, generator=torch.Generator().manual_seed(step))
    sizes, targets = torch.tensor([[height, width]] * images), small.targets_for([2, step % 2][:images])
    return Inputs(batch.to(device), sizes.to(device), targets.to(device))


def steps_of(model, settings, sizes, device, **options):
    """The trainer, and all that its steps gave and left."""
    notes = []
    made = Trainer(copy.deepcopy(model).to(device), settings, notes.append, **options)
    losses = [
        made.step(step, [inputs(step + part, *size, device) for part in range(settings.accumulate)])
        for step, size in enumerate(sizes)
    ]
    return made, notes, (losses, made.result.state_dict(), made.state())


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "precision": "fp32", "warmup_steps": 3},
        {"optimizer": "adamw", "clip_norm": 0.5, "average_decay": 0.9, "schedule": "cosine", "backbone_lr_factor": 0.1},
        {"optimizer": "adamw", "precision": "fp16", "accumulate": 3},
    ],
)
def test_replayed_steps_equal_eager_ones_bit_for_bit(device, settings):
    model, settings, sizes = models.create(toy.NAME, 3), Settings(9, 6, 0.01, **settings), [(48, 48)] * 4
    made, notes, outcome = steps_of(model, settings, sizes, device)
    assert (len(made.graphs), notes) == (settings.accumulate, [])
    assert_close(outcome, steps_of(model, settings, sizes, device, graphs=False)[2], atol=0, rtol=0)


def test_a_cascade_has_a_graph_for_each_shape_and_draws_each_steps_own_samples(device):
    model, settings = small.create(CASCADE, frozen_bn=False), Settings(9, 2, 1e-3, optimizer="adamw")
    sizes = [(64, 96), (96, 64), (64, 96), (96, 64)]
    made, notes, outcome = steps_of(model, settings, sizes, device)
    assert (len(made.graphs), notes) == (2, [])
    assert_close(outcome, steps_of(model, settings, sizes, device, graphs=False)[2], atol=0, rtol=0)


def test_a_replayed_step_that_is_not_finite_changes_nothing(device):
    made = steps_of(models.create(toy.NAME, 3), Settings(9, 2, 0.01), [(48, 48)], device)[0]
    before, bad = copy.deepcopy(made.model.state_dict()), inputs(1, 48, 48, device)
    made.step(1, [bad._replace(images=bad.images * torch.inf)])
    assert_close(made.model.state_dict(), before, atol=0, rtol=0)
    assert (len(made.graphs), made.skipped, made.strikes) == (1, 1, 1)


class Waiting(toy.Toy):
    def pyramid(self, maps):
        return [x / max(1.0, x.max().item()) for x in maps]


class Counting(toy.Toy):
    """Its Python would be left out of a replay."""

    calls = 0

    def pyramid(self, maps):
        self.calls += 1
        return [x * self.calls for x in maps]


@pytest.mark.parametrize(("family", "reason"), [(Waiting, "wait for the device"), (Counting, "differed")])
def test_a_family_that_cannot_be_captured_trains_eagerly_and_one_line_says_why(device, family, reason):
    model, settings, sizes = models.create(toy.NAME, 3), Settings(9, 2, 0.01), [(48, 48)] * 3
    model.__class__ = family
    made, (note,), outcome = steps_of(model, settings, sizes, device)
    assert "without CUDA graphs" in note and reason in note and len(made.graphs) == 0
    assert made.model.backbone.first[1].num_batches_tracked == 3
    model.capturable = False
    eager, notes, wanted = steps_of(model, settings, sizes, device)
    assert eager.graphs is None and not notes
    if family is Waiting:
        assert_close(outcome, wanted, atol=0, rtol=0)


def test_a_resumed_run_on_graphs_equals_an_unbroken_one(device, tmp_path):
    def train(out, **arguments):
        overrides = {"steps": 6, "workers": 0, "views": 0, "average_decay": 0.9}
        return run.train(
            toy.NAME, *toy.sets(), out, recipe="quick", overrides=overrides, device=device.type, **arguments
        )

    class Interrupting(toy.At):
        def validated(self, score, best):
            raise KeyboardInterrupt

    with mock.patch.object(trainer.CheckedGraphs, "_eagerly", autospec=True, wraps=None) as eagerly:
        eagerly.side_effect = lambda graphs, function, inputs: function(*(x.to(device) for x in inputs))
        model = train(tmp_path / "whole")
    assert eagerly.call_count == 1
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", reporter=Interrupting(0, None))
    train(tmp_path / "broken", resume=True)
    assert toy.outcome(tmp_path / "broken") == toy.outcome(tmp_path / "whole")
    assert all(x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes for x in model.state_dict().values())


def test_a_loop_of_ones_own_learns_on_one_graph_and_resumes_exactly(device):
    dataset, settings = toy.sets()[0], Settings(12, 2, 0.01, optimizer="adamw", average_decay=0.9)
    first, second = (TrainingStep(models.create(toy.NAME, 3).to(device), settings) for _ in range(2))
    batches = [Collate(first.result.config)([dataset[index], dataset[index + 1]]) for index in (0, 2)]
    losses = [float(first(*batches[step % 2])["total"]) for step in range(10)]
    assert losses[8] < losses[0] and len(first._trainer.graphs) == 1
    second.load_state_dict(first.state_dict())
    for batch in batches:
        assert_close(second(*batch), first(*batch), atol=0, rtol=0)
    assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)
    with pytest.raises(FastdetError, match="schedule has ended"):
        first(*batches[0])
    with pytest.raises(FastdetError, match="another model or optimiser"):
        second.load_state_dict({})


@pytest.mark.parametrize(("name", "frozen_stages"), [("afe-ssd300", 4), (CASCADE, 1)])
def test_weights_that_are_cast_together_train_as_autocasts_do(name, frozen_stages):
    """The gradients are gathered in the layout that cuDNN wants, and in half precision."""
    model = small.create(name, frozen_stages=frozen_stages)
    part = inputs(0, *model.input_size(48, 72), "cpu", images=1)
    if "ssd" in name:  # whose first stages are slow in half precision on a CPU
        part = part._replace(images=model.run_frozen(part.images))
        part.images.maps[:] = [x.bfloat16() for x in part.images.maps]
    with gpu_path():
        made = Trainer(copy.deepcopy(model), Settings(9, 1, 1.0, weight_decay=0, precision="bf16"))
        made.step(0, [part])
        torch.manual_seed(trainer.seed_for(0, trainer.Draw.SAMPLING, 0))
        with torch.autocast("cpu", torch.bfloat16):
            loss = sum(model.loss(part.images, part.targets, part.image_sizes).values())
        loss.backward()
    assert len(made._gradients._stand_ins) > 30
    for (key, old), new in zip(model.named_parameters(), made.model.parameters(), strict=True):
        gradient = torch.zeros_like(old) if old.grad is None else old.grad
        assert (old - new - gradient).norm() <= 0.03 * gradient.norm() + 1e-5, key


@pytest.mark.parametrize(("name", "options"), [("afe-ssd300", {}), (CASCADE, {"frozen_bn": False})])
def test_a_whole_step_has_no_wait_or_shape_from_data_and_the_trainer_adds_at_most_40_launches(name, options):
    model = small.create(name, **options)
    guards = {"optimizer": "adamw", "clip_norm": 5, "average_decay": 0.9, "backbone_lr_factor": 0.2}
    with gpu_path():
        step = TrainingStep(model, Settings(9, 2, 1e-3, precision="fp16", **guards))
        traffic = StepTraffic.of_step(step, inputs(0, *model.input_size(48, 72), "cpu"))  # on fake tensors
    convolutions = sum(isinstance(layer, torch.nn.Conv2d) for layer in model.modules())
    assert 20 < traffic.own <= 40 and traffic.launches["_to_copy"] < convolutions / 2
