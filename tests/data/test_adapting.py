import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import tv_tensors
from torchvision.transforms import v2

from fastdet import models
from fastdet.data import Augmentation, Dataset, as_dataset, open_dataset, write_image
from fastdet.data.identity import digests
from fastdet.errors import FastdetError
from fastdet.evaluation import evaluate
from fastdet.training import Collate
from tests.training import toy

PIXELS = torch.randint(256, (3, 20, 30), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
TARGET = {"boxes": [[2, 4, 12, 10]], "labels": [1]}
NAMES = ["a", "b"]
ROWS = PIXELS.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("image", [PIXELS / 255, tv_tensors.Image(PIXELS), ROWS, Image.fromarray(ROWS)], ids=type)
@pytest.mark.parametrize(
    "boxes", [np.array(TARGET["boxes"]), tv_tensors.BoundingBoxes([[2, 4, 10, 6]], format="XYWH", canvas_size=(20, 30))]
)
def test_every_form_of_an_item_reads_alike(image, boxes):
    found, target = as_dataset([(image, TARGET | {"boxes": boxes, "image_id": 7})], NAMES)[0]
    assert torch.equal(found, PIXELS) and {name: target[name].tolist() for name in TARGET} == TARGET


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((PIXELS, TARGET | {"labels": [2]}), "label 2 is outside 0 to 1. torchvision counts from 1"),
        ((PIXELS, TARGET | {"labels": [0.5]}), "label 0.5"),
        ((PIXELS, TARGET | {"labels": ["a"]}), "labels must hold numbers"),
        ((PIXELS, TARGET | {"labels": [0, 1]}), r"boxes must be \[N, 4\]"),
        ((PIXELS, TARGET | {"boxes": [[9, 9, 4, 4]]}), r"\(x, y, w, h\)"),
        ((PIXELS, TARGET | {"iscrowd": [0, 1]}), "iscrowd must have one value"),
        ((PIXELS, {"bboxes": []}), "dict with boxes and labels"),
        ((PIXELS / 64 - 2, TARGET), "The model normalises"),
        ((PIXELS.permute(1, 2, 0), TARGET), r"got \[20, 30, 3\]"),
        (PIXELS, "must be a pair"),
    ],
)
def test_a_bad_item_is_named(item, message):
    with pytest.raises(FastdetError, match=f"item 1 of the data set.*{message}"):
        as_dataset([(PIXELS, TARGET), item], NAMES)


def test_a_set_needs_a_length_and_class_names():
    for dataset, names, message in [(iter([]), NAMES, "length"), ([], NAMES, "no images"), ([0], None, "class_names")]:
        with pytest.raises(FastdetError, match=message):
            as_dataset(dataset, names)


def test_subsets_and_joins_of_our_own_sets_keep_their_files_and_names():
    demo = open_dataset("demo", "train", subset=6)
    joined = as_dataset(ConcatDataset([Subset(demo, [4, 1]), Subset(Subset(demo, [5, 0]), torch.tensor([1]))]))
    assert (joined.class_names, digests(joined)) == (demo.class_names, [digests(demo)[i] for i in (4, 1, 0)])
    mixed = as_dataset(ConcatDataset([[(PIXELS, TARGET)], demo]))
    assert mixed.class_names == demo.class_names and torch.equal(mixed[2][0], demo[1][0])
    with pytest.raises(FastdetError, match="same classes"):
        as_dataset(ConcatDataset([demo, as_dataset([(PIXELS, TARGET)], NAMES)]))


def test_a_set_that_draws_at_random_repeats_by_seed_with_boxes_that_fit_its_pixels():
    class Moving(list):
        def __getitem__(self, index):
            x, image = random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ())), PIXELS * 0
            image[:, :, x] = 255
            return image, {"boxes": [[x, 0, x + 1, 20]], "labels": [1]}

    state, dataset = random.getstate(), as_dataset(Moving([0]), NAMES).relabel(["b"], {1: 0})
    samples = [dataset.sample(0, seed) for seed in (0, 1, 2, 3, 4, 1)]
    places = [int(image[0, 0].argmax()) for image, _ in samples]
    assert places == [int(target["boxes"][0, 0]) for _, target in samples] and places[1] == places[5]
    assert len(set(places)) > 2 and random.getstate() == state
    assert all(target["labels"].tolist() == [0] for _, target in samples)


def test_records_take_paths_and_pixels_and_are_scored(tmp_path):
    write_image(PIXELS, tmp_path / "a.png")
    records = [{"image": image, **TARGET} for image in (str(tmp_path / "a.png"), ROWS)]
    dataset = Dataset.from_records([*records, {"image": PIXELS, "boxes": [], "labels": []}], NAMES)
    assert all(torch.equal(dataset[index][0], PIXELS) for index in range(3))
    found = [dataset[index][1] | {"scores": torch.ones(count)} for index, count in enumerate((1, 1, 0))]
    assert evaluate(dataset, found).ap == evaluate([dataset[i] for i in range(3)], found, class_names=NAMES).ap == 1


def test_any_v2_transform_augments():
    crop = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((20, 20)), v2.ToDtype(torch.float32, scale=True)])
    target = {"boxes": torch.tensor([[2.0, 4, 12, 10], [0, 0, 3, 3]]), "labels": torch.tensor([1, 0])}
    for transform in (crop, v2.Compose([crop, v2.SanitizeBoundingBoxes()])):
        image, found = Augmentation(transform)(PIXELS, target | {"difficult": torch.zeros(2)})
        assert torch.equal(image, PIXELS.flip(2)[:, :, 5:25])
        assert (found["boxes"].tolist(), found["labels"].tolist()) == ([[13, 4, 20, 10]], [1])


def test_a_run_uses_its_transform_and_asks_for_it_again(tmp_path):
    calls = []

    def doubled(image, target):
        calls.append(1)
        return image, {name: torch.cat([column] * 9) for name, column in target.items()}

    toy.register()
    toy.train(tmp_path, augmentation=doubled, overrides={"steps": 2})
    assert len(calls) >= 8
    with pytest.raises(FastdetError, match="on each resume"):
        toy.train(tmp_path, resume=True, overrides={"steps": 2})


def test_collating_resizes_pads_and_leaves_crowds_out():
    config = models.configure("cascade-rcnn-r50", num_classes=2, short_side=40)
    batch, sizes, targets = Collate(config)([(PIXELS, TARGET), (PIXELS.mT, TARGET | {"iscrowd": [1]})])
    assert (batch.shape, sizes.tolist(), targets.counts.tolist()) == ((2, 3, 64, 64), [[40, 60], [60, 40]], [1, 0])
    assert targets.boxes[0].tolist() == [[4, 8, 24, 20]] and 0.9 < batch.max() <= 1
