import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import launches
from cases import CASES
from fastdet import models
from fastdet.training import save_model
from harness.machine import Ceilings

FOLDER = Path(__file__).parents[2] / "benchmarks"
OPS = [name for name, case in CASES.items() if not case.ships_with]
QUICK = ["--seconds", 0, "--rounds", 1, "--peers", "torchvision,eager"]


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs a benchmark in this process, on the CPU, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Ceilings, "measure", lambda *_: Ceilings(10, 100))  # takes seconds

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--device", "cpu", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(FOLDER / name), run_name="__main__")
        return ending.value.code, *capsys.readouterr()

    return run


def test_every_op_agrees_with_its_peers(script, tmp_path):
    code, out, _ = script("ops.py", "--ops", *OPS, "--scale", 0.05, *QUICK, "--json")
    results = json.loads(out)["results"]
    assert [result["case"] for result in results] == OPS
    assert [entry for result in results for entry in result["contenders"] if entry["status"] != "ok"] == []
    assert all(row["peers"] for result in results for row in result["rows"])
    assert code == 0
    assert sorted(path.name for path in tmp_path.glob("runs/benchmarks/*")) == ["ops.json", "ops.md", "ops.png"]


def test_the_sweep_reaches_ten_times_the_size_on_real_outputs(script, shared_data, tmp_path):
    real = ["--ssd-outputs", shared_data / "ssd_outputs.npz"]
    code, out, _ = script(
        "ops.py", "--ops", "nms,multiclass_nms", "--sweep", "--scale", 0.2, *real, *QUICK, "--out", "."
    )
    sizes = [result["size"] for result in json.loads((tmp_path / "sweep.json").read_text())["results"]]
    assert [size.split(" boxes")[0] for size in sizes[:3]] == ["1,000 real SSD", "3,000 real SSD", "10,000 real SSD"]
    assert code == 0 and "| NMS " in out


def test_fps_prints_json_alone_for_a_checkpoint_and_photographs(script, tmp_path):
    options = {"short_side": 64, "long_side": 96, "neck_channels": 8, "head_channels": 8, "test_proposals": 50}
    save_model(models.create("cascade-rcnn-r50", 2, **options), tmp_path / "a.safetensors")
    Image.effect_noise((90, 60), 60).save(tmp_path / "a.jpg")
    code, out, _ = script(
        "fps.py", "--weights", "a.safetensors", "--images", ".", "--batch", 2, "--seconds", 0, "--json"
    )
    (row,) = json.loads(out)
    assert code == 0 and (row["model"], row["batch"]) == ("cascade-rcnn-r50", 2)
    assert row["speedup"] == pytest.approx(row["fps"] / row["baseline_fps"]) and row["calls"] == 5


@pytest.mark.parametrize("name", launches.TARGETS)
def test_launches_and_traffic_are_within_their_targets_and_below_the_baselines(name):
    inference, training = launches.count(name)
    most_launches, most_mb = inference["target"]
    assert inference["launches"] <= most_launches and inference["mb"] <= most_mb
    assert all(row[key] < row[f"baseline_{key}"] for row in (inference, training) for key in ("launches", "mb"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fps.py", "--models", "yolo"], "got yolo"),
        (["fps.py", "--batch", "0"], "above 0"),
        (["fps.py", "--dtype", "int8"], "invalid choice"),
        (["fps.py", "--device", f"cuda:{torch.cuda.device_count()}"], "no device"),
        (["fps.py", "--images", "nowhere"], "nowhere"),
        (["fps.py", "--images", "."], "no image"),
        (["fps.py", "--weights", "nothing.pth"], "nothing.pth"),
        (["ops.py", "--ops", "conv"], "got conv"),
        (["ops.py", "--seconds", "nan"], "0 or more seconds"),
        (["ops.py", "--ops", "ssd300", "--peers", "eager"], "needs torchvision"),
        (["ops.py", "--ssd-outputs", FOLDER / "ops.py"], "must be an .npz file"),
    ],
)
def test_a_bad_option_gets_one_message(script, arguments, message):
    code, out, err = script(*arguments)
    assert code and not out and message in f"{code}{err}"
