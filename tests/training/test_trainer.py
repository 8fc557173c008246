import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fastdet import models
from fastdet.training import Settings
from fastdet.training.batches import Batches
from fastdet.training.trainer import Trainer, choose_precision
from tests.training import toy


def start(options=None, **settings):
    torch.manual_seed(0)
    model, settings = models.create(toy.NAME, 3, **(options or {})), Settings(9, 4, 0.01, **settings)
    return Trainer(model, settings), Batches(toy.sets()[0], model.config, settings)


def snapshot(trainer):
    return {name: tensor.clone() for name, tensor in (trainer.model.state_dict() | trainer.optimizer.state()).items()}


def poison_input(model):
    return model.backbone.second.register_forward_pre_hook(lambda _, inputs: inputs[0] * math.nan)


def poison_gradient(model):
    return model.head.predictors[0].bias.register_hook(lambda gradient: gradient + math.inf)


def poison_statistics(model):
    def overflow(norm, *_):
        norm.running_var.data.fill_(math.inf)

    return model.backbone.second[1].register_forward_hook(overflow)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_steps_equal_plain_torch_with_clipping_groups_and_schedule(optimizer):
    trainer, batches = start(
        optimizer=optimizer, clip_norm=0.5, backbone_lr_factor=0.1, warmup_steps=2, weight_decay=0.1
    )
    plain_model = start()[0].model
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in plain_model.parameters()]
    plain = (
        torch.optim.SGD(groups, momentum=0.9) if optimizer == "sgd" else torch.optim.AdamW(groups, betas=(0.9, 0.99))
    )
    for step, lr in enumerate([0.005, 0.01, 0.01]):
        (batch,) = batches[step]
        trainer.step(step, [batch])
        plain.zero_grad()
        sum(plain_model.loss(batch.images(), batch.targets).values()).backward()
        assert torch.nn.utils.clip_grad_norm_(plain_model.parameters(), 0.5) > 0.5
        for group, (name, _) in zip(plain.param_groups, plain_model.named_parameters(), strict=True):
            group["lr"] = lr * (0.1 if name.startswith("backbone") else 1)
        plain.step()
    assert_close(trainer.model.state_dict(), plain_model.state_dict(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("poison", [poison_input, poison_gradient, poison_statistics])
def test_a_non_finite_step_changes_no_weight_statistic_or_momentum(optimizer, poison):
    trainer, batches = start(optimizer=optimizer)
    for step in (0, 2):  # the very first, and one with momentum behind it
        before = snapshot(trainer)
        with poison(trainer.model):
            trainer.step(step, batches[step])
        assert_close(snapshot(trainer), before, rtol=0, atol=0)
        trainer.step(step + 1, batches[step + 1])
        assert not torch.equal(trainer.model.head.predictors[0].weight, before["head.predictors.0.weight"])
    assert trainer.skipped == 2
    assert all(tensor.isfinite().all() for tensor in snapshot(trainer).values())


def test_accumulation_averages_the_parts_gradients():
    trainer, batches = start({"frozen_bn": True}, accumulate=2, weight_decay=0)
    parts, parameters = batches[0], list(trainer.model.parameters())
    assert [len(part.pixels) for part in parts] == [2, 2]
    loss = sum(sum(trainer.model.loss(part.images(), part.targets).values()) for part in parts) / 2
    expected = [p - 0.01 * g for p, g in zip(parameters, torch.autograd.grad(loss, parameters), strict=True)]
    assert_close(trainer.step(0, parts)["total"], loss)
    assert_close(parameters, expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_takes_nearly_the_fp32_step(precision):
    def change(precision):
        trainer, batches = start(precision=precision)
        before = trainer.model.head.predictors[0].weight.detach().clone()
        trainer.step(0, batches[0])
        return trainer.model.head.predictors[0].weight.detach() - before

    exact = change("fp32")
    assert 0 < (change(precision) - exact).norm() / exact.norm() < 0.3


def test_an_fp16_overflow_halves_the_loss_scale_and_is_not_divergence():
    trainer, batches = start(precision="fp16")
    trainer.optimizer.loss_scale.fill_(2.0**30)
    trainer.step(0, batches[0])
    assert (trainer.optimizer.loss_scale, trainer.skipped, trainer.strikes) == (2.0**29, 1, 0)


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((9, 0), "bf16")])
def test_mixed_precision_is_chosen_only_where_it_gains(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GeForce RTX 2080")
    assert choose_precision("auto", torch.device("cuda")) == precision
    assert choose_precision("auto", torch.device("cpu")) == "fp32"


def test_the_frozen_cache_runs_each_view_once_and_its_size_changes_no_bit():
    def run(cache_gb):
        trainer, batches = start({"frozen_stages": 1}, views=2, cache_gb=cache_gb)
        calls = []
        trainer.model.backbone.first.register_forward_hook(lambda *_: calls.append(1))
        for step in range(9):
            trainer.step(step, batches[step])
        return len(calls), snapshot(trainer)

    (cached_calls, cached), (calls, uncached) = run(1.0), run(0.0)
    assert (cached_calls, calls) == (12, 36)
    assert_close(cached, uncached, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"optimizer": "adamw", "clip_norm": 1.0}, {"precision": "fp16", "accumulate": 2}])
def test_a_step_never_reads_a_value_back(settings):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
            return op(*args, **(kwargs or {}))

    trainer, batches = start(**settings)
    parts = batches[0]
    with Watch():
        losses = trainer.step(0, parts)
        with pytest.raises(AssertionError, match="scalar"):
            losses["total"].item()
