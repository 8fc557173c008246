"""The plan and the expected time that a run reports first."""

import time

import pytest

from fastdet import training
from fastdet.training import forecast
from tests.training import toy


class Log(training.Reporter):
    def planned(self, text):
        self.plan = text

    def timed(self, seconds):
        self.expected_end = time.perf_counter() + seconds


@pytest.mark.parametrize(
    "overrides", [{"views": 0}, {"views": 8}, {"views": 8, "cache_gb": 0}, {"views": 8, "cache_gb": 0.001}]
)
def test_the_forecast_foresees_the_cache_and_the_validations(tmp_path, monkeypatch, overrides):
    """On a clock that only the network moves: a frozen stage takes 3 seconds an image, and the rest 1."""

    def run_stage(self, index, maps):
        now[0] += len(maps[-1]) * (3, 1, 0)[index]
        return original(self, index, maps)

    now, original, log = [0.0], toy.ToyBackbone.run_stage, Log()
    monkeypatch.setattr(toy.ToyBackbone, "run_stage", run_stage)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    toy.train(tmp_path, toy.sets(val=12), overrides={"steps": 60, **overrides}, reporter=log)
    assert log.expected_end == pytest.approx(now[0], rel=0.07)


def test_the_forecast_changes_no_bit(tmp_path, monkeypatch):
    toy.train(tmp_path / "timed")
    monkeypatch.setattr(forecast.Forecast, "seconds_left", lambda *_: 0)
    toy.train(tmp_path / "untimed")
    assert toy.outcome(tmp_path / "timed") == toy.outcome(tmp_path / "untimed")


@pytest.mark.parametrize(
    ("recipe", "overrides", "parts"),
    [
        ("quick", {"steps": 1, "val_images": 2}, ["1 steps of 4 images", "2 of 3 images", "AP50", "--recipe full"]),
        ("full", {"tile": 128}, ["tiles of 128 pixels from 6 images", "afresh", "averaged", "all 3 images"]),
    ],
)
def test_the_plan_says_what_the_run_does(tmp_path, recipe, overrides, parts):
    toy.train(tmp_path, recipe=recipe, overrides=overrides, reporter=(log := Log()))
    assert [part for part in parts if part not in log.plan] == []
    assert log.expected_end
