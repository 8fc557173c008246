"""The choice among the configurations, and the memory of it, on a stand-in GPU."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from fastdet.inference import convolutions, cuda_graph, optimized, tuning
from fastdet.inference.configuration import InferenceConfig
from fastdet.nn import folding
from fastdet.ops import triton
from tests.models import small
from tests.models.gpu_path import gpu_path

CASCADE = "hr-cascade-rcnn-w18"


@pytest.fixture
def model(stand_in_gpu, monkeypatch):
    """One that `optimize()` tunes."""
    monkeypatch.setattr(optimized, "has_graphs", lambda _: True)
    monkeypatch.setattr(cuda_graph, "_TIMED_REPLAYS", 1)
    monkeypatch.setattr(convolutions, "_REPEATS", 1)
    with gpu_path():
        yield small.shared(CASCADE)


@pytest.fixture
def timed(monkeypatch):
    """The shapes at which configurations were tried. None is run, and the one with the longest name is the fastest."""
    shapes = []

    def time(tuner, config):
        shapes.append(tuner.tuning.shape)
        return tuning.Trial(config, 100 - len(str(config)))

    monkeypatch.setattr(tuning._Tuner, "_time", time)
    return shapes


def test_the_fastest_configuration_is_kept_and_cudnn_searches_only_meanwhile(model, stand_in_gpu):
    fast, batch = model.optimize(), small.batch_for(model)
    small.assert_same_detections(fast(batch), model(batch))
    times = {trial.form: trial.milliseconds for trial in fast.trials}
    assert len(times) == 4 and times[fast.form] == min(times.values()) < max(times.values())
    assert fast.form.fused and str(fast).splitlines()[0] == f"{CASCADE} on cpu in float32: {fast.form}"
    assert set(stand_in_gpu.searched) == {True} and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("fault", "problem"), [(mock.Mock(side_effect=RuntimeError("no engine")), "no engine"), (None, "differs")]
)
def test_a_kernel_that_fails_or_disagrees_is_passed_over(model, monkeypatch, fault, problem):
    right, batch = torch.cudnn_convolution_relu, small.batch_for(model)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cudnn_convolution_relu", fault or (lambda *arguments: right(*arguments) * 1.01))
        fast = model.optimize()
        small.assert_same_detections(fast(batch), model(batch))
    assert "cuDNN was passed over" in str(fast) and problem in str(fast)


def test_a_configuration_whose_heads_disagree_is_passed_over(model, monkeypatch):
    monkeypatch.setattr(tuning, "uses_tensor_cores", lambda *_: True)
    monkeypatch.setattr(folding, "pad_channels", lambda folded: folded.rpn.predictor.weight.mul_(1.5))
    fast = model.optimize()
    assert not fast.form.padded
    assert [trial.form.padded for trial in fast.trials if "differ" in str(trial)] == [True]


def test_a_model_whose_graph_disagrees_runs_without_one(model, monkeypatch):
    monkeypatch.setattr(cuda_graph.GraphCache, "time", lambda _, run, x, **__: ([2 * y for y in run(x)], 1.0))
    fast, batch = model.optimize(), small.batch_for(model)
    with pytest.warns(UserWarning, match="without a CUDA graph.*differ"):
        small.assert_same_detections(fast(batch), model(batch))
    assert len(fast._graphs) == 0 and not Path(os.environ["FASTDET_CACHE"]).exists()


@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_is_timed_for_a_user_who_wants_repeatable_results(model, stand_in_gpu, monkeypatch, deterministic):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    fast = model.optimize(tune=deterministic)
    fast(small.batch_for(model))
    assert (fast.trials, stand_in_gpu.searched) == ([], [False])


def test_each_size_of_batch_is_tuned_when_it_comes_but_not_a_short_last_batch(model, timed):
    fast, image = model.optimize(), torch.zeros(3, 64, 128, dtype=torch.uint8)
    assert not timed
    assert len(fast.predict([image] * 13, batch_size=12)) == 13 and set(timed) == {(12, 64, 128)}
    fast.predict([image] * 2)
    fast.predict(image)
    assert set(timed) == {(12, 64, 128), (2, 64, 128)}
    assert [tuning.size_class((images, 300, 300)) for images in (1, 2, 4, 5, 16, 17)] == [0, 1, 1, 2, 2, 3]


def test_a_second_snapshot_remembers_the_choice_unless_the_network_or_dtype_differs(model, timed):
    first = model.optimize()
    assert first.trials and timed
    timed.clear()
    retrained = small.create(CASCADE, score_threshold=0.3)
    assert retrained.optimize().trials == first.trials and not timed
    for other in (model.optimize(torch.float64), small.create(CASCADE, neck_channels=24).optimize()):
        timed.clear()
        assert other.trials and timed


def test_the_kernels_of_single_layers_are_remembered_too(model, stand_in_gpu):
    batch = small.batch_for(model)
    first, second = model.optimize(), model.optimize()
    first(batch)
    stand_in_gpu.searched.clear()
    small.assert_same_detections(second(batch), model(batch))
    assert len(stand_in_gpu.searched) == 1
    assert second._latest.folded.kernels.choices == first._latest.folded.kernels.choices != {}


def test_a_damaged_or_unwritable_cache_only_costs_another_tuning(model, timed, monkeypatch):
    config = model.optimize().form
    (file,) = Path(os.environ["FASTDET_CACHE"]).iterdir()
    file.write_text(file.read_text()[:50])
    timed.clear()
    assert model.optimize().form == config and timed
    monkeypatch.setenv("FASTDET_CACHE", str(file))
    with pytest.warns(UserWarning, match="will tune .* again"):
        assert model.optimize().form == config


@pytest.mark.parametrize(
    ("chosen", "obstacle", "chains"),
    [("auto", None, {"native", "triton", "cuDNN"}), ("auto", "none", {"native", "cuDNN"}), ("native", None, {None})],
)
def test_the_chains_kernels_are_tried_where_they_can_run(stand_in_gpu, timed, monkeypatch, chosen, obstacle, chains):
    monkeypatch.setattr(triton, "obstacle", lambda *_: obstacle)
    model = copy.deepcopy(small.shared("afe-ssd300"))
    for chain in model.mfems:
        chain.implementation = chosen
    trials = tuning.tuning_for(model, model.device, torch.float32, (1, 300, 300)).trials
    assert {trial.form.chain for trial in trials} == chains
    assert trials[-1].form == InferenceConfig("channels_last", fused=True, parallel=True, chain=trials[-1].form.chain)
