import json
import math
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastdet
from fastdet import training
from fastdet.errors import FastdetError
from fastdet.models.checkpoint import saved_step
from fastdet.training import folder, loop
from tests.training import toy


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_a_run_records_its_settings_scores_and_curves(tmp_path):
    model = toy.train(tmp_path, overrides={"lr": "0.002", "nms_iou": 0.3}, origin={"data": "demo"})
    record, scores = (json.loads((tmp_path / name).read_text()) for name in ("run.json", "validation.json"))
    assert (record["settings"]["lr"], record["config"]["nms_iou"], record["origin"]) == (0.002, 0.3, {"data": "demo"})
    assert [(score["step"], score["images"]) for score in scores] == [(3, 3), (6, 3)]
    curves = EventAccumulator(str(tmp_path)).Reload()
    assert [point.step for point in curves.Scalars("loss/total")] == [1, 2, 3, 4, 5, 6]
    assert [point.value for point in curves.Scalars("val/ap50")] == pytest.approx([score["ap50"] for score in scores])
    torch.testing.assert_close(fastdet.load(tmp_path / "last.safetensors").state_dict(), model.state_dict())


def test_the_seed_decides_the_weights(tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        torch.seed()
        toy.train(tmp_path / name, overrides={"seed": seed})
    assert toy.outcome(tmp_path / "a") == toy.outcome(tmp_path / "b") != toy.outcome(tmp_path / "c")


def test_a_folder_stands_for_its_best_checkpoint(tmp_path, monkeypatch):
    scores = iter([0.2, 0.9, 0.5])
    monkeypatch.setattr(loop, "validate", lambda *_: {"ap50": next(scores), "ap": 0.1})
    last = toy.train(tmp_path / "run", overrides={"validations": 3})
    assert saved_step(tmp_path / "run/best.safetensors") == 4
    best = fastdet.load(tmp_path / "run")
    torch.testing.assert_close(best.state_dict(), fastdet.load(tmp_path / "run/best.safetensors").state_dict())
    assert not torch.equal(best.head.predictors[0].weight, last.head.predictors[0].weight)
    unvalidated = toy.train(tmp_path / "blind", overrides={"validations": 0})
    torch.testing.assert_close(fastdet.load(tmp_path / "blind").state_dict(), unvalidated.state_dict())


def test_a_new_run_never_overwrites_an_old_one(tmp_path):
    (tmp_path / "train.log").write_text("a file of the user's does not make the folder a run")
    toy.train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FastdetError, match="already holds a run"):
        toy.train(tmp_path)
    assert contents(tmp_path) == before


def test_two_runs_cannot_share_a_folder(tmp_path, monkeypatch):
    def intrude():
        with pytest.raises(FastdetError, match="still training"):
            toy.train(tmp_path, resume=True)
        refused.append(True)

    refused = []
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    toy.train(tmp_path, reporter=toy.At(1, intrude))
    assert refused


def test_a_run_that_keeps_diverging_stops_and_leaves_only_finite_weights(tmp_path):
    with pytest.raises(FastdetError, match=r"diverged at step 1\d:.*--lr"):
        toy.train(tmp_path, overrides={"lr": 1e20, "steps": 100, "save_seconds": 0})
    assert all(tensor.isfinite().all() for tensor in fastdet.load(tmp_path).state_dict().values())


def test_one_bad_batch_is_skipped_and_reported(tmp_path, monkeypatch):
    class Notes(training.Reporter):
        def note(self, text):
            notes.append(text)

    notes, factors, loss = [], iter([1, math.nan, *[1] * 6]), toy.Toy.loss
    monkeypatch.setattr(toy.Toy, "loss", lambda *a, **k: {"all": sum(loss(*a, **k).values()) * next(factors)})
    toy.train(tmp_path, reporter=Notes())
    assert len(notes) == 1 and notes[0].startswith("Step 2: 1 step(s) skipped")
    assert saved_step(tmp_path / "last.safetensors") == 6


def test_images_without_objects_train_but_a_set_of_nothing_else_is_refused(tmp_path):
    train_set, val_set = toy.sets()
    empty = [record.keep(record.iscrowd) for record in train_set.records]
    toy.train(tmp_path / "a", (replace(train_set, records=[train_set.records[0], *empty[1:]]), val_set))
    assert saved_step(tmp_path / "a/last.safetensors") == 6
    with pytest.raises(FastdetError, match="training set has no objects"):
        toy.train(tmp_path / "b", (replace(train_set, records=empty), val_set))
    with pytest.raises(FastdetError, match="validation images have no objects"):
        toy.train(tmp_path / "b", (train_set, replace(train_set, records=empty)))


def test_a_truncated_image_is_named_before_the_first_step_and_the_folder_stays_free(tmp_path):
    train_set, val_set = toy.sets()
    cut = tmp_path / "cut.jpg"
    cut.write_bytes(val_set.records[0].image.read_bytes()[:2000])
    with pytest.raises(FastdetError, match=r"cut\.jpg"):
        toy.train(tmp_path / "run", (train_set, replace(val_set, records=[replace(val_set.records[0], image=cut)])))
    assert not folder.RunFolder(tmp_path / "run").holds_a_run()


@pytest.mark.parametrize("steps", [1, 2])
def test_a_run_that_diverges_in_its_last_steps_says_so(tmp_path, steps):
    with pytest.raises(FastdetError, match="diverged"):
        toy.train(tmp_path, overrides={"lr": 1e6, "steps": steps})
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_papers_run_stands_for_its_last_checkpoint(tmp_path):
    toy.train(tmp_path, recipe="paper", overrides={"steps": 2, "batch_size": 2, "validations": 1})
    assert folder.RunFolder(tmp_path).checkpoint().name == "last.safetensors"
