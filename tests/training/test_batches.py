import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastdet import models
from fastdet.data import DataOptions, Dataset
from fastdet.errors import FastdetError
from fastdet.training import Settings, loader_watch, plan
from fastdet.training.batches import Batches
from fastdet.training.datasets import open_sets
from tests.training import toy

SSD = models.configure("ssd300")


def batches(dataset=None, config=SSD, **settings):
    return Batches(dataset or toy.sets()[0], config, Settings(9, 4, 1.0, **{"workers": 0, **settings}))


def test_every_epoch_sees_each_image_once_in_a_new_order():
    epochs = [[batches().view_at(6 * epoch + place).image for place in range(6)] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(6)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize(("views", "distinct"), [(2, 12), (0, 36)])
def test_views_limit_how_many_augmented_images_there_are(views, distinct):
    steps = batches(config=toy.ToyConfig(), views=views, augmentation="light")
    assert len({image.numpy().tobytes() for step in range(9) for image in steps[step][0].images()}) == distinct


def test_a_step_is_the_same_in_a_worker_and_from_any_starting_point():
    settings, cpu = {"augmentation": "ssd", "fog": 0.5}, torch.device("cpu")
    loaded = list(batches(workers=2, **settings).load(7, cpu))
    assert len(loaded) == 2
    torch.testing.assert_close(loaded[1], batches(**settings)[8], rtol=0, atol=0)
    assert not torch.equal(loaded[1][0].pixels, batches(seed=1, **settings)[8][0].pixels)


def test_boxes_follow_the_resized_image_and_crowds_are_left_out():
    dataset = toy.sets(1)[0]
    record = dataset.records[0]
    dataset = replace(dataset, records=[replace(record, iscrowd=np.arange(len(record.labels)) == 0)])
    config = models.configure("hr-cascade-rcnn-w18", short_side=80)
    (batch,) = batches(dataset, config, augmentation="none")[0]
    assert batch.pixels.shape == (4, 96, 128, 3)
    assert batch.image_sizes.tolist() == [[80, 100]] * 4
    kept = batch.targets.boxes[0, : batch.targets.counts[0]]
    torch.testing.assert_close(kept, torch.tensor(record.boxes[1:] * 80 / 256).float())


def test_an_image_that_vanishes_is_named_without_the_workers_traceback(tmp_path):
    dataset = toy.sets(1)[0]
    dataset = replace(dataset, records=[replace(dataset.records[0], image=tmp_path / "gone.jpg")])
    with pytest.raises(FastdetError, match=r"\A\S+gone.jpg: the image is missing\Z"):
        next(batches(dataset, workers=1).load(0, torch.device("cpu")))


def test_a_second_data_set_validates_with_the_training_sets_classes():
    train_set, val_set = open_sets("demo", None, "demo", "test", DataOptions(classes=("square", "circle"), subset=5))
    assert (len(train_set), len(val_set)) == (5, 32)
    assert train_set.class_names == val_set.class_names == ["square", "circle"]


def mixed_set(count):
    sizes = [(40 + index % 5, 60) if index % 3 else (70, 30 + index % 7) for index in range(count)]
    records = [{"image": torch.zeros(3, *size).byte(), "boxes": [[2, 2, 25, 30]], "labels": [0]} for size in sizes]
    return Dataset.from_records(records, ["thing"])


@pytest.mark.parametrize("count", [3, 30, 32])
def test_a_cascades_batches_are_landscape_or_portrait_and_an_epoch_still_sees_each_image_once(count):
    steps = batches(mixed_set(count), models.configure("hr-cascade-rcnn-w18"))
    seen = np.array([steps.view_at(position).image for position in range(4 * count)])
    assert (np.sort(seen.reshape(4, count)) == np.arange(count)).all()
    is_portrait = seen.reshape(-1, 4) % 3 == 0
    assert (is_portrait.any(1) != is_portrait.all(1)).sum() <= 2 * 4
    assert count < 30 or np.count_nonzero(np.diff(is_portrait[:, 0])) > 2 * 4  # the two kinds take turns


def test_for_graphs_a_cascades_batches_have_a_few_shapes():
    config, settings = models.configure("hr-cascade-rcnn-w18", short_side=128, long_side=320), Settings(40, 1, 1.0)
    shapes = {}
    for few in (False, True):
        steps = Batches(mixed_set(20), config, replace(settings, augmentation="ssd"), few_shapes=few)
        shapes[few] = {side for step in range(40) for side in steps[step][0].pixels.shape[1:3]}
    assert shapes[True] == {128, 224, 320} and len(shapes[False]) > 4


@pytest.mark.parametrize(("waiting", "workers", "advice"), [(1, 1, "--workers 7"), (1, 7, "more cores"), (0, 1, None)])
def test_a_run_that_waits_for_its_loader_says_so_once(monkeypatch, waiting, workers, advice):
    now, notes = [0.0], []
    monkeypatch.setattr(loader_watch, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    watch = loader_watch.LoaderWatch(torch.device("cpu"), workers, notes.append)
    for _ in range(100):
        now[0] += waiting
        watch.arrived()
        now[0] += 1
        watch.asking()
    assert [advice in note for note in notes] == [True] * waiting


def test_a_gpu_gets_a_worker_for_each_spare_core_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(24))
    assert (plan._default_workers(torch.device("cuda")), plan._default_workers(torch.device("cpu"))) == (23, 1)
