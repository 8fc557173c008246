"""`--set` on the commands that run a trained model."""

import json

import pytest
import torch

import fastdet
from fastdet import models
from fastdet.cli.model import load_with_options
from fastdet.data import list_images, read_image
from fastdet.training import save_model
from tests.data.clips import video
from tests.training import toy

DATA = ["--data", "demo", "--split", "val", "--subset", 2]


@pytest.mark.parametrize(
    "options",
    [
        {"nms": "gaussian", "nms_sigma": 0.1},
        {"nms_iou": 0.1},
        {"class_agnostic": True},
        {"max_detections": 3},
        {"tile": 100},
    ],
    ids=str,
)
def test_detect_equals_the_model_with_those_options(cli, untrained, tmp_path, options):
    path, model = list_images(["demo"])[0], fastdet.load(untrained)
    flags = [word for name, value in options.items() for word in ("--set", f"{name}={value}")]
    assert cli("detect", untrained, path, "--out", tmp_path, "--no-draw", *flags).code == 0
    scores = [row["score"] for row in json.loads((tmp_path / "detections.json").read_text())]
    plain, changed = (
        each.predict([read_image(path)])[0]["scores"].tolist() for each in (model, model.with_options(**options))
    )
    assert scores == pytest.approx(changed, abs=1e-4) and scores != pytest.approx(plain, abs=1e-4)


def test_eval_counts_the_limit_for_each_tile(cli, untrained):
    def run(*options):
        result = cli("eval", untrained, *DATA, "--json", *(word for option in options for word in ("--set", option)))
        return sum(row["detections"] for row in json.loads(result.out)["classes"]), result.err

    count, said = run("max-detections=1")
    assert count == 2 and "An image holds" in said and "--set max_detections=100" in said
    count, said = run("max_detections=1", "tile=32")
    assert count > 20 and "holds" not in said


def test_a_cascades_size_changes_and_its_weights_stay(tmp_path):
    model = models.create("cascade-rcnn-r50", 2, backbone="resnet10t", neck_channels=8, head_channels=8)
    save_model(model, tmp_path / "a.safetensors")
    changed = load_with_options(str(tmp_path / "a.safetensors"), ["short_side=96", "long_side=128", "test_proposals=5"])
    assert changed.input_size(300, 400) == (96, 128) and not changed.training
    assert all(map(torch.equal, model.state_dict().values(), changed.state_dict().values()))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect RUN demo --out OUT --set mean=0,0,0", "mean belongs to the training"),
        ("eval RUN --data demo --set prior_sizes=1,2,3,4,5,6,7", "Here --set takes class_agnostic, max_detections"),
        ("export RUN OUT --set size=512", "size belongs to the training"),
        ("detect RUN demo --out OUT --set num_classes=1", "cannot change afterwards"),
        ("detect RUN demo --out OUT --set nms_io=0.5", "did you mean nms_iou?"),
        ("detect RUN demo --out OUT --set nms=soft", "one of hard, linear, gaussian"),
        ("detect RUN demo --out OUT --set tile", "NAME=VALUE"),
        ("eval --detections OUT --data demo --set nms=hard", "give a checkpoint"),
    ],
)
def test_a_bad_option_gets_one_message_before_any_work(cli, untrained, tmp_path, command, message):
    result = cli(*({"RUN": untrained, "OUT": tmp_path / "out"}.get(word, word) for word in command.split()))
    assert result.code == 1 and message in result.err and not (tmp_path / "out").exists()


def test_an_image_far_larger_than_the_training_images_is_named_once(cli, toy_model, tmp_path):
    toy.train(tmp_path / "run", overrides={"steps": 1})
    small, clip = list_images(["demo"])[0], video(tmp_path / "large.mp4", 2, size=(1200, 1600))

    def said(*arguments):
        return cli("detect", tmp_path / "run", *arguments, "--out", tmp_path / "out", "--no-draw").err

    assert said(small) == said(clip, "--set", "tile=800") == ""
    assert said(small, clip).count("large.mp4 is 1600×1200") == said(clip).count("--set tile=") == 1
