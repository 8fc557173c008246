"""Training at the scale of tiles."""

import pickle
import signal
from dataclasses import replace

import pytest
import torch

import fastdet
from fastdet import models
from fastdet.data import Dataset, write_image
from fastdet.data import dataset as dataset_module
from fastdet.loading import size_advice
from fastdet.training import scratch
from fastdet.training.crops import crops_of
from fastdet.training.plan import make_plan
from tests.training import toy

SMALL = [[5, 5, 25, 20], [290, 140, 310, 160], [570, 380, 600, 400]]


def scene(boxes, size=(400, 600), **columns):
    """Object `n` has the colour `n + 1`. The first lies on top."""
    image = torch.zeros(3, *size, dtype=torch.uint8)
    for label, (x1, y1, x2, y2) in reversed(list(enumerate(boxes))):
        image[:, y1:y2, x1:x2] = label + 1
    return {"image": image, "boxes": boxes, "labels": list(range(len(boxes))), **columns}


def scenes(*records, folder=None):
    for number, record in enumerate(records if folder else []):
        write_image(record["image"], path := folder / f"{number}.png")
        record["image"] = path
    return Dataset.from_records(records, ["a", "b", "c", "d"])


def drawn(crops, seeds=20):
    return [crops.sample(index, seed) for index in range(len(crops)) for seed in range(seeds)]


def survey_only(size, side, count=400, images=4):
    """Annotations of images that are never read: `count` squares of `side` in each."""
    corners = torch.rand(count, 2, generator=torch.Generator().manual_seed(0)) * (torch.tensor(size[::-1]) - side)
    record = {"image": "absent.jpg", "boxes": torch.cat([corners, corners + side], 1), "labels": [0] * count}
    dataset = Dataset.from_records([record] * images, ["a"])
    return replace(dataset, records=[replace(record, stated_size=size) for record in dataset.records])


def plan(dataset, name="ssd300", recipe=None, weights=None, **overrides):
    return make_plan(name, recipe, dataset, overrides, weights, torch.device("cpu"))


def test_a_crops_boxes_lie_on_its_pixels_and_every_object_is_shown_whole_at_many_places():
    places = {label: set() for label in range(3)}
    for image, target in drawn(crops_of(scenes(scene(SMALL)), 100)):
        assert image.shape == (3, 100, 100)
        for (x1, y1, x2, y2), label in zip(target["boxes"].int().tolist(), target["labels"].tolist(), strict=True):
            assert (image[0, y1:y2, x1:x2] == label + 1).all()
            assert (image[0] == label + 1).sum() == (x2 - x1) * (y2 - y1)
            if [x2 - x1, y2 - y1] == [SMALL[label][2] - SMALL[label][0], SMALL[label][3] - SMALL[label][1]]:
                places[label].add((x1, y1))
    assert len(places[1]) > 15 and places[0] and places[2] == {(70, 80)}


def test_empty_tiles_are_few_but_reach_the_whole_image():
    crops = crops_of(scenes(scene(SMALL), scene([])), 100)
    assert [len(record.labels) for record in crops.records] == [1, 1, 1, 1, 0, 0]  # of 48 tiles; a border cuts one box
    positions = scene([]) | {"image": torch.arange(600).div(100).byte().expand(3, 400, 600)}
    assert {int(image[0, 50, 50]) for image, _ in drawn(crops_of(scenes(positions), 100), 60)} == set(range(6))


def test_an_object_larger_than_a_tile_is_shown_in_a_coarse_view_without_the_specks():
    crops = crops_of(scenes(scene([[10, 10, 18, 18], [100, 50, 500, 350]])), 100)
    (whole,) = [target for image, target in drawn(crops, 1) if image.shape == (3, 400, 600)]
    assert whole["boxes"].tolist() == [[100, 50, 500, 350]]
    assert all(1 not in record.labels for record in crops.records[:-1])  # a tile shows too little of it


def test_an_image_within_a_tile_stays_whole_and_a_crowd_draws_no_crop():
    dataset = scenes(scene(SMALL, iscrowd=[True, False, True]))
    torch.testing.assert_close(drawn(crops_of(dataset, 600), 1), [dataset[0]])
    assert crops_of(dataset, 500)[0][0].shape == (3, 400, 500)
    assert len(crops_of(dataset, 100)) == 3


@pytest.mark.parametrize(("gigabytes", "reads_later"), [(1, 0), (0.00073, 1), (0, 6)])
def test_an_image_is_decoded_once_as_far_as_there_is_room(tmp_path, monkeypatch, gigabytes, reads_later):
    dataset = scenes(scene(SMALL[:1], (90, 90)), scene(SMALL), folder=tmp_path)
    expected, reads, read = drawn(crops_of(dataset, 100), 1), [], dataset_module.read_interleaved
    monkeypatch.setattr(dataset_module, "read_interleaved", lambda *arguments: reads.append(1) or read(*arguments))
    with scratch.decoded(dataset, gigabytes) as kept:
        crops = pickle.loads(pickle.dumps(crops_of(kept, 100)))
        torch.testing.assert_close(drawn(crops, 1), expected, rtol=0, atol=0)
    assert len(reads) == reads_later


@pytest.mark.parametrize(
    ("size", "side", "tile"),
    [
        ((2400, 3200), 36, 592),
        ((2400, 3200), 6, 300),  # never magnified
        ((2400, 3200), 200, 0),  # large images of large objects
        ((480, 640), 12, 0),  # tiles would show little more
    ],
)
def test_tiles_are_turned_on_where_objects_would_be_too_small(size, side, tile):
    assert plan(survey_only(size, side)).config.tile == tile


@pytest.mark.parametrize(("name", "sizes"), [("ssd300", "prior_sizes"), ("hr-cascade-rcnn-w18", "anchor_sizes")])
def test_priors_and_limits_fit_the_tiles_and_the_user_has_the_last_word(name, sizes):
    dataset = survey_only((2400, 3200), 36)
    tiled, whole = plan(dataset, name), plan(dataset, name, tile=0).config
    assert getattr(whole, sizes)[0] < 12 < getattr(tiled.config, sizes)[0] < 24
    assert tiled.config.max_detections == models.configure(name).max_detections < whole.max_detections
    assert tiled.settings.val_images < 10
    assert (plan(dataset, name, tile=800).config.tile, plan(dataset, name, "paper").config.tile) == (800, 0)


def test_an_epoch_and_the_size_of_a_set_count_tiles():
    assert plan(survey_only((2400, 3200), 36, 2000), tile=800, epochs=1, batch_size=1).settings.steps == 4 * 12
    assert plan(survey_only((2400, 3200), 6, images=40)).recipe == "full"


def test_fine_tuning_keeps_the_tile_only_with_the_heads():
    dataset = survey_only((2400, 3200), 200)
    same, other = (models.create(toy.NAME, class_names=[name], tile=320) for name in "ab")
    assert plan(dataset, toy.NAME, weights=same).config.tile == 320
    assert plan(survey_only((200, 200), 60), toy.NAME, weights=other).config.tile == 0


def test_a_tiled_run_resumes_exactly_and_its_checkpoint_remembers(tmp_path):
    overrides = {"tile": 128, "fog": 0.5}
    toy.train(tmp_path / "unbroken", overrides=overrides | {"workers": 1})
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "run", overrides=overrides, reporter=toy.At(2, lambda: signal.raise_signal(2)))
    toy.train(tmp_path / "run", overrides={"scratch_gb": 0}, resume=True)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    config = fastdet.load(tmp_path / "run").config
    assert config.tile == 128 and size_advice(tmp_path / "run", config)(5000, 5000) is None
    assert "--set tile=128" in size_advice(tmp_path / "run", replace(config, tile=0))(5000, 5000)


def test_an_image_far_larger_than_those_trained_on_gets_advice(tmp_path):
    model = toy.train(tmp_path / "run", overrides={"steps": 1})
    advice = size_advice(tmp_path / "run", model.config)
    assert advice(512, 640) is None
    assert all(part in advice(768, 960) for part in ("960×768", "320×256", "trained on", "--set tile=288"))
    models.save_model(model, bare := tmp_path / "bare.safetensors")
    advice = size_advice(bare, model.config)
    assert advice(768, 960) is None
    assert "--set tile=560" in advice(2400, 3200) and "trained on" not in advice(2400, 3200)
