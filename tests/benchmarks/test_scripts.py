import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from cases import CASES
from fastdet import models
from harness.results import load
from suites import launches

QUICK = ["--seconds", 0, "--rounds", 1, "--peers", "torchvision,eager"]


def saved(folder):
    (file,) = folder.glob("runs/benchmarks/*")
    return load(file)


def test_every_op_agrees_with_its_peers(script, tmp_path):
    code, out, _ = script("run.py", "ops", "--scale", 0.05, *QUICK)
    results = saved(tmp_path)
    assert [result.case for result in results] == list(CASES)
    assert [entry for result in results for entry in result.entries if entry.error] == []
    assert all(result.ours and result.peers() for result in results)
    assert code == 0 and "| NMS: 250 clustered boxes" in out


def test_an_op_runs_at_several_sizes_on_real_outputs(script, shared_data):
    real = ["--ssd-outputs", shared_data / "ssd_outputs.npz"]
    code, out, _ = script("ops.py", "nms", "--scale", 0.2, 2, *real, *QUICK, "--json")
    assert [result["size"].split(" boxes")[0] for result in json.loads(out)] == ["1,000 real SSD", "10,000 real SSD"]
    assert code == 0


def test_fps_prints_json_alone_for_a_checkpoint_and_photographs(script, tmp_path):
    options = {"short_side": 64, "long_side": 96, "neck_channels": 8, "head_channels": 8, "test_proposals": 50}
    models.save_model(models.create("cascade-rcnn-r50", 2, **options), tmp_path / "a.safetensors")
    Image.effect_noise((90, 60), 60).save(tmp_path / "a.jpg")
    arguments = ["--weights", "a.safetensors", "--images", ".", "--batch", 2, "--seconds", 0, "--json"]
    code, out, _ = script("fps.py", *arguments)
    (row,), (result,) = json.loads(out), saved(tmp_path)
    assert code == 0 and (row["model"], row["batch"], row["baseline"]) == ("cascade-rcnn-r50", 2, "eager")
    assert row["speedup"] == pytest.approx(row["fps"] / row["baseline_fps"]) and row["calls"] == 5
    assert result.ours[0].figures["fps"] == row["fps"] and result.versions["torch"] == torch.__version__


@pytest.mark.parametrize("name", launches.LIMITS)
def test_launches_and_traffic_are_within_their_targets_and_below_the_baselines(script, tmp_path, name):
    assert script("run.py", "launches", "--models", name)[0] == 0
    inference, training = saved(tmp_path)
    assert [verdict.met for verdict in inference.verdicts] == [True, True]
    for ours, theirs in (inference.entries, training.entries):
        assert all(ours.figures[key] < theirs.figures[key] for key in ("launches", "moved_mb"))


def test_the_commands_run_without_their_network_beside_the_decoding(script, tmp_path):
    code, _, err = script("run.py", "commands", "--count", 40, "--rounds", 1)
    assert code == 0, err
    for result in saved(tmp_path):
        assert [entry.library for entry in result.entries] == ["fastdet", "JPEG decoding"]
        assert result.size.startswith("40 generated JPEGs") and len(result.verdicts) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fps.py", "--models", "yolo"], "got yolo"),
        (["fps.py", "--batch", "0"], "above 0"),
        (["fps.py", "--dtype", "int8"], "invalid choice"),
        (["fps.py", "--images", "nowhere"], "nowhere"),
        (["fps.py", "--images", "."], "no image"),
        (["fps.py", "--weights", "nothing.pth"], "nothing.pth"),
        (["run.py", "everything"], "invalid choice"),
        (["run.py", "ops", "conv"], "got conv"),
        (["run.py", "ops", "--seconds", "nan"], "0 or more seconds"),
        (["run.py", "ops", "--peers", "tensorrt"], "got tensorrt"),
        (["run.py", "ops", "--ssd-outputs", Path(__file__)], "must be an .npz file"),
    ],
)
def test_a_bad_option_gets_one_message(script, arguments, message):
    code, out, err = script(*arguments)
    assert code and not out and message in f"{code}{err}"
