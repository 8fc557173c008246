"""The forms that a GPU runs, on the emulator, and the choice among them, on a stand-in card."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdet.inference import forms, optimized
from fastdet.inference.forms import LAYOUTS, Form, in_form
from fastdet.ops import triton
from tests.models import small
from tests.models.gpu_form import gpu_form

CASCADE = "hr-cascade-rcnn-w18"
NAMES = [*small.FAMILIES, "cascade-rcnn-r50"]


def with_biases(name):
    """New convolutions have none, so one that went missing would not show."""
    model = copy.deepcopy(small.shared(name))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            layer.bias.data += 0.05 * torch.randn_like(layer.bias)
    return model


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=[pytest.mark.slow] * ("ssd" in name and (index + turn) % 2))
        for index, name in enumerate(NAMES)
        for turn, layout in enumerate(LAYOUTS)
    ],
)
def test_the_gpu_form_detects_as_the_model_does(name, layout, emulated):
    model = with_biases(name)
    batch, sizes = small.batch_for(model), torch.tensor([[60, 250]])
    with gpu_form(), emulated() as emulator, torch.no_grad():
        found = in_form(model, torch.float32, Form(layout))(batch, sizes)
        assert emulator.launches > 30 and emulator.reads == 0
    small.assert_same_detections(found, model(batch, sizes))


@pytest.mark.parametrize("name", ["rmfe-ssd300", CASCADE])
def test_the_form_with_cudnns_epilogue_detects_the_same(name):
    model = with_biases(name)
    batch = small.batch_for(model, images=1 if "ssd" in name else 2)
    with gpu_form(), torch.no_grad():
        found = in_form(model, torch.float32, Form("NCHW", "cuDNN"))(batch)
    small.assert_same_detections(found, model(batch))


@pytest.mark.parametrize(
    ("name", "layout"),
    [pytest.param(name, layout, marks=[pytest.mark.slow] * ("ssd" in name)) for name in NAMES for layout in LAYOUTS],
)
def test_the_gpu_form_has_the_same_losses_and_gradients(name, layout, emulated):
    """In float64, where rounding flips no ReLU and picks no other box."""

    def step(model):
        torch.manual_seed(0)
        losses = model.train().loss(small.batch_for(model), small.targets_for([2]))
        return losses, torch.autograd.grad(sum(losses.values()), [p for p in model.parameters() if p.requires_grad])

    model = with_biases(name).double()
    wanted, model.layout = step(copy.deepcopy(model)), LAYOUTS[layout]
    with gpu_form(), emulated():
        assert_close(step(model), wanted, rtol=1e-6, atol=1e-8)


@pytest.fixture
def tuning(card, monkeypatch):
    """A model that `optimize()` tunes."""
    monkeypatch.setattr(optimized, "_has_graphs", lambda _: True)
    monkeypatch.setattr(forms, "_TIMED_CALLS", 1)
    with gpu_form():
        yield small.shared(CASCADE)


def test_the_fastest_form_is_kept_and_cudnn_searches_only_meanwhile(tuning, card):
    fast, batch = tuning.optimize(), small.batch_for(tuning)
    times = {trial.form: trial.milliseconds for trial in fast.trials}
    assert len(times) == 4 and times[fast.form] == min(times.values()) < max(times.values())
    assert str(fast).splitlines()[0] == f"{CASCADE} on cpu in float32: {fast.form}"
    small.assert_same_detections(fast(batch), tuning(batch))
    assert card.searched == [True] * 5 and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("fault", "problem"), [(mock.Mock(side_effect=RuntimeError("no engine")), "no engine"), (None, "differ")]
)
def test_a_form_that_fails_or_disagrees_is_passed_over(tuning, monkeypatch, fault, problem):
    right = torch.cudnn_convolution_relu
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cudnn_convolution_relu", fault or (lambda *arguments: right(*arguments) * 1.01))
        fast = tuning.optimize()
    assert fast.form.epilogue == "fastdet"
    assert [problem in str(trial) for trial in fast.trials] == [False, True, False, True]


@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_is_timed_for_a_user_who_wants_repeatable_results(tuning, card, monkeypatch, deterministic):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    fast = tuning.optimize(tune=deterministic)
    fast(small.batch_for(tuning))
    assert (fast.trials, card.searched) == ([], [False])


@pytest.mark.parametrize(("obstacle", "chains"), [(None, ["native"] * 4 + ["triton"]), ("none", ["native"] * 4)])
def test_the_chains_triton_kernel_is_tried_where_it_can_run(monkeypatch, obstacle, chains):
    monkeypatch.setattr(triton, "obstacle", lambda *_: obstacle)
    monkeypatch.setattr(forms, "_levels", lambda *_: [])
    monkeypatch.setattr(forms, "_try", lambda model, dtype, form, *_: forms.Trial(form, len(str(form))))
    trials = forms.try_forms(small.shared("afe-ssd300"), torch.float32)
    assert [trial.form.chain for trial in trials] == chains
    assert all(trial.form == Form("NCHW", "cuDNN", "triton") for trial in trials[4:])
