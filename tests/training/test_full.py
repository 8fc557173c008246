"""The recipe for a GPU or a large set, and its average of the weights."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import fastdet
from fastdet.models.checkpoint import saved_step
from fastdet.training import loop
from fastdet.training.plan import make_plan
from tests.training import toy
from tests.training.test_trainer import start

FULL = {"recipe": "full", "overrides": {"validations": 2}}


def default_plan(images, device, name=toy.NAME):
    dataset = toy.sets(10)[0]
    dataset = replace(dataset, records=dataset.records * (images // 10))
    return make_plan(name, None, dataset, {}, None, torch.device(device))


@pytest.mark.parametrize(("images", "recipe"), [(3000, "quick"), (3010, "full")])
def test_a_cpu_trains_a_large_set_in_full(images, recipe):
    assert default_plan(images, "cpu").recipe == recipe


@pytest.mark.parametrize("name", ["afe-ssd300", "cascade-rcnn-r50"])
def test_a_gpu_trains_all_of_the_model_and_validates_on_all_images(name):
    plan = default_plan(100, "cuda", name)
    settings = plan.settings
    assert (plan.recipe, plan.config.frozen_stages, settings.views, settings.val_images) == ("full", 0, 0, 0)
    assert settings.best_by == "ap" and settings.average_decay > 0


def test_a_full_run_grows_with_the_set_and_the_device():
    def seen(images, device):
        settings = default_plan(images, device).settings
        return settings.steps * settings.batch_size

    assert 5 * 4000 < seen(4000, "cpu") < seen(4000, "cuda") < seen(40_000, "cuda") / 4


def test_a_short_full_run_validates_at_most_once_an_epoch():
    plans = (
        make_plan(toy.NAME, "full", toy.sets(16)[0], {"epochs": n}, None, torch.device("cpu")) for n in (0.5, 3, 50)
    )
    assert [plan.settings.validations for plan in plans] == [1, 3, 10]


def test_the_average_follows_weights_and_statistics_and_leaves_training_alone():
    (trainer, batches), (plain, _) = start(average_decay=0.3), start()
    expected = {}
    for step, decay in enumerate([0, 0.1, 2 / 11, 0.25, 0.3, 0.3]):
        trainer.step(step, batches[step])
        plain.step(step, batches[step])
        live = {name: value for name, value in plain.model.state_dict().items() if value.is_floating_point()}
        expected = {name: decay * expected.get(name, 0) + (1 - decay) * value for name, value in live.items()}
    assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert_close({name: trainer.result.state_dict()[name] for name in expected}, expected)


def test_the_average_is_what_is_validated_saved_and_returned(tmp_path, monkeypatch):
    def validate(model, *_):
        validated.append({name: value.clone() for name, value in model.state_dict().items()})
        return next(scores)

    validated, scores = [], iter([{"ap": 0.5, "ap50": 0.6}, {"ap": 0.4, "ap50": 0.9}])
    monkeypatch.setattr(loop, "validate", validate)
    returned = toy.train(tmp_path / "run", **FULL).state_dict()
    assert saved_step(tmp_path / "run/best.safetensors") == 3
    assert_close(fastdet.load(tmp_path / "run").state_dict(), validated[0], rtol=0, atol=0)
    for weights in (returned, fastdet.load(tmp_path / "run/last.safetensors").state_dict()):
        assert_close(weights, validated[1], rtol=0, atol=0)
    live = toy.train(tmp_path / "live", recipe="full", overrides={"validations": 0, "average_decay": 0})
    assert not torch.equal(live.head.predictors[0].weight, returned["head.predictors.0.weight"])


@pytest.mark.parametrize("step", [2, 3, 6])
def test_the_average_resumes_exactly(tmp_path, step):
    toy.train(tmp_path / "unbroken", **FULL)
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "run", reporter=toy.At(step, lambda: signal.raise_signal(2)), **FULL)
    toy.train(tmp_path / "run", resume=True)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


def test_a_run_whose_record_lacks_the_later_settings_resumes_as_it_began(tmp_path):
    toy.train(tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "run", reporter=toy.At(2, lambda: signal.raise_signal(2)))
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    for name in ("scratch_gb", "average_decay", "best_by"):
        del record["settings"][name]
    del record["config"]["tile"], record["config"]["tile_overlap"]
    path.write_text(json.dumps(record))
    toy.train(tmp_path / "run", resume=True)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
