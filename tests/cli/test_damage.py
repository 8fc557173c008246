"""Outputs never become inputs, names are printed as text, and damage ends in an error that names the file."""

import json
import os
import resource
import shutil
import sys

import pytest

from fastdet.data import open_dataset
from tests.cli.test_true_scores import NAMES, noisy
from tests.data.clips import animation, video
from tests.data.samples import YOLO, coco_json, picture, write
from tests.training import toy

pytestmark = pytest.mark.usefixtures("toy_model")


@pytest.mark.parametrize("out", ["images/val/found", "images/val"])
@pytest.mark.parametrize("source", ["images/val", "elsewhere"])
def test_drawings_are_no_images_of_a_set(cli, untrained, tmp_path, source, out):
    images = [picture(tmp_path / folder / "a.bmp") for folder in ("images/val", "elsewhere")]
    write(tmp_path / "labels/val/a.txt", YOLO)
    write(tmp_path / "data.yaml", "val: images/val\nnames: [circle, square]")
    assert cli("detect", untrained, tmp_path / source, "--out", tmp_path / out).code == 0
    assert cli("eval", untrained, "--data", tmp_path, "--plots", tmp_path / out).code == 0
    for path in (tmp_path, tmp_path / "labels/val"):
        assert [record.image for record in open_dataset(path).records] == images[:1]
    own = picture(tmp_path / out / "a.png", (30, 30))  # the user's, where a drawing was
    assert own in [record.image for record in open_dataset(tmp_path).records]


def test_drawings_are_never_found_in_place_of_lost_images(cli, untrained, tmp_path):
    image, file = picture(tmp_path / "photos/a.jpg"), write(tmp_path / "truth.json", coco_json(["/gone/a.jpg"]))
    assert cli("detect", untrained, image, "--out", tmp_path / "found").code == 0
    assert open_dataset(file).records[0].image == image
    assert open_dataset(file, images=tmp_path / "found").records[0].image == tmp_path / "found/a.jpg"


@pytest.mark.parametrize(("name", "shown"), [("a\x1b[2J", r"a\x1b[2J"), (os.fsdecode(b"caf\xe9"), r"caf\xe9")])
def test_names_are_printed_as_text(cli, tmp_path, name, shown):
    data, run = noisy(tmp_path / name, NAMES[:4]), tmp_path / f"run {name}"
    for folder, suffix in (("Annotations", "xml"), ("JPEGImages", "jpg")):
        (data / f"{folder}/00.{suffix}").rename(data / f"{folder}/{name}.{suffix}")
    picture(data / f"JPEGImages/unlabelled {name}.jpg")
    clip = shutil.copy(video(tmp_path / "a.mp4", 2), tmp_path / f"{name}.mp4")
    training = "train", toy.NAME, "--data", data, "--out", run, "--steps", 2, "--workers", 0, "--fog", 1
    for command, code in (
        (("data", data), 0),
        (training, 0),
        ((*training, "--resume"), 0),
        (("eval", run, "--data", data, "--fog", "--plots", run / "plots"), 0),
        (("detect", run, data, clip, write(tmp_path / f"{name}.png", "no picture"), "--out", run / "found"), 1),
        (("fog", data, "--out", run / "fogged"), 0),
    ):
        result = cli(*command)
        printed = result.out + result.err
        assert result.code == code and shown in printed and name not in printed, printed
    rows = json.loads((run / "found/detections.json").read_text())
    assert str(data / f"JPEGImages/{name}.jpg") in {row["file_name"] for row in rows}


@pytest.mark.parametrize("room", [1, 50_000])
def test_a_full_disk_is_an_error_that_names_the_results(cli, untrained, tmp_path, room):
    images, limits = (
        [picture(tmp_path / f"{number}.png") for number in range(9)],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        result = cli("detect", untrained, *images, "--out", tmp_path / "out", "--no-draw")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file = tmp_path / "out/detections.json"
    assert result.code == 1 and f"cannot write {file}" in result.err and "Wrote" not in result.out
    assert json.loads(file.read_text()) if room > 1 else not file.exists()


ALTERED = "is not as fastdet wrote it"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("validation.json", [{}], f"{ALTERED}: Object missing required field `step`"),
        (
            "validation.json",
            [{"step": 2, "ap": 0, "ap50": "high"}],
            f"{ALTERED}: Expected `float`, got `str` - at `$[0].ap50`",
        ),
        (
            "images.json",
            {"train": [1], "validation": [], "inherited": []},
            f"{ALTERED}: Expected `array`, got `int` - at `$.train[0]`",
        ),
        (
            "run.json",
            lambda old: json.loads(old) | {"origin": 1},
            f"{ALTERED}: Expected `object`, got `int` - at `$.origin`",
        ),
        ("run.json", lambda old: json.loads(old) | {"format": 99}, "has format 99, newer"),
        ("last.safetensors", lambda old: old[:-9000] + bytes(8192) + old[-808:], "is damaged: its checksum"),
    ],
)
def test_a_damaged_file_of_a_run_is_named(cli, train, tmp_path, name, content, cause):
    run = train(data := noisy(tmp_path / "set", NAMES[:4]))
    write(run / name, content((run / name).read_bytes()) if callable(content) else content)
    result = cli("train", toy.NAME, "--data", data, "--out", run, "--resume")
    assert result.code == 1 and f"{run / name} {cause}" in result.err


def test_without_pyav_a_video_names_the_extra_and_the_rest_is_done(cli, untrained, tmp_path, monkeypatch):
    sources = video(tmp_path / "a.mp4", 2), animation(tmp_path / "b.gif"), picture(tmp_path / "c.png")
    monkeypatch.setitem(sys.modules, "av", None)
    result = cli("detect", untrained, *sources, "--out", tmp_path / "out")
    assert result.code == 1 and result.err.count("fastdet[video]") == 2 and (tmp_path / "out/c.png").exists()
    assert "b#3" in (tmp_path / "out/detections.json").read_text()
