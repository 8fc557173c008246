"""A run knows its images, and `eval` keeps them out of its scores."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from fastdet.data import DataOptions, open_training_sets
from fastdet.inference import batching
from fastdet.models.checkpoint import read_header, saved_step
from tests.data.samples import HEIGHT, WIDTH, voc_folder, write
from tests.training import toy

pytestmark = pytest.mark.usefixtures("toy_model")

NAMES = [f"{number:02}" for number in range(24)]


def noisy(root, names=NAMES[:20], **splits):
    voc_folder(root, names, **splits)
    for name in names:
        pixels = np.random.default_rng(int(name)).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"JPEGImages/{name}.jpg")
    return root


@pytest.fixture
def train(cli, tmp_path):
    def run(data, *options, out=tmp_path / "run"):
        result = cli("train", toy.NAME, "--data", data, "--out", out, "--steps", 2, "--workers", 0, *options)
        assert result.code == 0, result.err
        return out

    return run


@pytest.fixture
def score(cli):
    def run(checkpoint, data, *options):
        result = cli("eval", checkpoint, "--data", data, "--json", *options)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def listed(run, side):
    return [path for _, path in json.loads((run / "images.json").read_text())[side]]


def test_after_trainval_the_default_is_the_untouched_test_split(cli, train, score, tmp_path):
    data = noisy(tmp_path / "set", NAMES, train=NAMES[:12], val=NAMES[12:20], trainval=NAMES[:20], test=NAMES[20:])
    run = train(data, "--split", "trainval")
    assert [score(run, data)[key] for key in ("split", "images", "trained_on")] == ["test", 4, 0]
    overlap = sum(name[-6:-4] in NAMES[12:20] for name in listed(run, "train"))
    assert [score(run, data, "--split", "val")[key] for key in ("images", "trained_on")] == [8, overlap]
    assert f"The run trained on {overlap} of them" in cli("eval", run, "--data", data, "--split", "val").out
    drawn = score(run, data, "--val-fraction", 0.9)
    assert drawn["trained_on"] == 0 and set(drawn["files"]) <= set(listed(run, "validation"))


@pytest.mark.parametrize("splits", [{}, {"train": NAMES[:20], "val": NAMES[:20]}])
def test_without_a_separate_split_the_held_out_images_are_scored(cli, train, score, tmp_path, splits):
    run = train(data := noisy(tmp_path / "set", **splits))
    figures = score(run, data)
    assert (figures["files"], figures["left_out_as_trained_on"]) == (listed(run, "validation"), 18)
    assert figures["files"][0] in cli("eval", run, "--data", data).out


def test_the_record_survives_moving_renaming_and_adding(train, score, tmp_path):
    run = train(noisy(tmp_path / "set"))
    checkpoint = shutil.copy(run / "best.safetensors", tmp_path / "alone.safetensors")
    moved = noisy((tmp_path / "set").rename(tmp_path / "moved"), NAMES[20:])
    assert train(moved, "--resume") == run
    for file in list(moved.rglob("1*.*")):
        file.rename(file.with_stem(f"new-{file.stem}"))
    assert score(checkpoint, moved)["images"] == 2 + 4


def test_nothing_left_is_an_error_and_fine_tuning_inherits(cli, train, tmp_path):
    first = train(noisy(tmp_path / "first", NAMES[:12], train=NAMES[:10], val=NAMES[10:12]))
    second = train(noisy(tmp_path / "second", NAMES[12:]), "--weights", first, out=tmp_path / "tuned")
    result = cli("eval", second, "--data", noisy(tmp_path / "copy", NAMES[:10]))
    assert result.code == 1 and "trained on every one" in result.err


def test_a_copy_of_a_training_image_does_not_validate(train, tmp_path):
    data = noisy(tmp_path / "set", train=NAMES[:16], val=NAMES[16:20])
    shutil.copy(data / "JPEGImages/00.jpg", data / "JPEGImages/19.jpg")
    assert [path[-6:-4] for path in listed(train(data), "validation")] == NAMES[16:19]


def test_skipped_images_are_recorded(cli, train, tmp_path):
    bad = write(noisy(tmp_path / "set") / "JPEGImages/03.jpg", "no picture")
    run = train(tmp_path / "set", "--skip-bad-images")
    assert list(json.loads((run / "images.json").read_text())["skipped"]) == [str(bad)]
    assert len(listed(run, "train") + listed(run, "validation")) == 19


def as_first_release(run):
    """Takes from a run's folder what fastdet 0.1.0 did not write."""
    new_options = ("pixel_range", "nms_sigma", "nms_min_score", "class_agnostic", "tile", "tile_overlap")
    record = json.loads((run / "run.json").read_text())
    record["config"] = {key: value for key, value in record["config"].items() if key not in new_options}
    record["origin"] = {k: v for k, v in record["origin"].items() if k not in ("format", "skip_bad_images", "version")}
    write(run / "run.json", {key: value for key, value in record.items() if key != "format"})
    for file in run.glob("*.safetensors"):
        header = {key: value for key, value in read_header(file).items() if not key.endswith("_on")}
        metadata = {"fastdet": json.dumps(header | {"config": record["config"]})}
        write(file, safetensors.torch.save(safetensors.torch.load_file(file), metadata))
    (run / "images.json").unlink()
    (run / ".saved").unlink()


def test_a_run_of_the_first_release_resumes_on_its_own_boxes_and_frames(cli, score, tmp_path):
    data, run = noisy(tmp_path / "set"), tmp_path / "run"
    label = {"category": "car", "box2d": {"x1": 10.1, "y1": 5, "x2": 30.3, "y2": 25}}
    frames = [{"name": f"{name}.jpg", "videoName": name[0], "labels": [label, label]} for name in NAMES[:20]]
    file, options = write(data / "frames.json", frames), DataOptions(version=1)
    sets = open_training_sets(file, options=options)
    assert (len(sets[1]), sets[1].records[0].boxes.tolist()) == (2, [[10.1, 5, 30.3, 25]] * 2)
    with pytest.raises(KeyboardInterrupt):
        toy.train(run, sets, origin={"data": str(file), **asdict(options)}, reporter=toy.At(4, interrupt))
    as_first_release(run)
    file = data.rename(tmp_path / "moved") / file.name
    assert [name[-6:] for name in score(run, file)["files"]] == [record.image.name for record in sets[1].records]
    assert cli("train", toy.NAME, "--data", file, "--out", run, "--resume").code == 0
    assert saved_step(run / "last.safetensors") == 6


def interrupt():
    raise KeyboardInterrupt


def test_when_its_data_has_changed_all_of_such_a_runs_training_split_counts_as_trained_on(train, score, tmp_path):
    as_first_release(
        run := train(
            data := noisy(tmp_path / "set", NAMES, trainval=NAMES[:18], test=NAMES[20:]), "--split", "trainval"
        )
    )
    write(data / "ImageSets/Main/trainval.txt", "\n".join(NAMES[:20]))
    assert score(run, data, "--split", "all")["trained_on"] == 20


def test_a_model_sees_16_bit_images_as_it_was_trained_on_them(cli, train, tmp_path, monkeypatch):
    data, brightest = noisy(tmp_path / "set", NAMES[:3]), []
    for name in NAMES[:3]:
        (data / f"JPEGImages/{name}.jpg").unlink()
        Image.fromarray(np.linspace(int(name), 4095, HEIGHT * WIDTH).astype(np.uint16).reshape(HEIGHT, WIDTH)).save(
            data / f"JPEGImages/{name}.png"
        )
    chunks = batching._chunks
    monkeypatch.setattr(batching, "_chunks", lambda images: chunks(brightest.append(int(i.max())) or i for i in images))
    run = train(data)
    for expected in (255, 16):
        assert cli("detect", run, data, "--out", tmp_path / "out").code == cli("eval", run, "--data", data).code == 0
        assert set(brightest) == {expected}
        brightest.clear()
        if expected == 255:
            as_first_release(run)
