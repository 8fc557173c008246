"""A run knows its images, and `eval` keeps them out of its scores."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fastdet.data import open_dataset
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


def test_images_that_a_run_got_as_pixels_are_left_out_too(score, tmp_path):
    dataset = open_dataset(data := noisy(tmp_path / "set", NAMES[:8]))
    items = [dataset[index] for index in range(8)]
    toy.train(tmp_path / "run", (items[:5], items[5:7]), class_names=dataset.class_names, overrides={"steps": 2})
    figures = score(tmp_path / "run", data)
    assert ([name[-6:-4] for name in figures["files"]], figures["validated_on"]) == (NAMES[5:8], 2)


def test_skipped_images_are_recorded(cli, train, tmp_path):
    bad = write(noisy(tmp_path / "set") / "JPEGImages/03.jpg", "no picture")
    run = train(tmp_path / "set", "--skip-bad-images")
    assert list(json.loads((run / "images.json").read_text())["skipped"]) == [str(bad)]
    assert len(listed(run, "train") + listed(run, "validation")) == 19
