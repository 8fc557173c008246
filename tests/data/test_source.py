"""Splits, subsets, class choices and the demo set."""

import pickle

import pytest

from fastdet.data import (
    DataOptions,
    check_dataset,
    match_classes,
    open_dataset,
    open_evaluation_set,
    open_training_sets,
)
from fastdet.errors import FastdetError
from tests.data.samples import OBJECTS, coco_json, ids_of, objects_of, voc_folder, write


@pytest.fixture
def hundred(tmp_path):
    return write(tmp_path / "set.json", coco_json([f"{number}.jpg" for number in range(100)]))


def test_a_subset_is_drawn_by_its_seed_and_split_without_overlap(hundred):
    def drawn(split, seed):
        return ids_of(open_dataset(hundred, split, subset=40, val_fraction=0.1, seed=seed))

    train, val = drawn("train", 1), drawn("val", 1)
    assert (len(train), len(val)) == (36, 4)
    assert sorted(train + val) == ids_of(open_dataset(hundred, subset=40, seed=1))
    assert val == drawn("val", 1) != drawn("val", 2)
    options = DataOptions(subset=40, val_fraction=0.1, seed=1)
    assert [ids_of(part) for part in open_training_sets(hundred, options=options)] == [train, val]
    assert ids_of(open_evaluation_set(hundred, options=options)) == val


def test_training_uses_the_validation_split_with_the_training_classes(tmp_path):
    write(tmp_path / "train.json", coco_json(["a.jpg"]))
    write(tmp_path / "valid.json", coco_json(["b.jpg"], OBJECTS[::-1]))
    train, val = open_training_sets(tmp_path)
    assert train.class_names == val.class_names == ["cat", "dog"]
    assert (val.records[0].labels.tolist(), val.category_ids) == ([1, 0], [13, 3])


def test_training_never_validates_on_its_own_images_by_default(tmp_path):
    voc_folder(tmp_path, "abc", trainval="abc", val="c")
    train, val = open_training_sets(tmp_path)
    assert (sorted(ids_of(train) + ids_of(val)), len(val)) == (["a", "b", "c"], 1)


def test_classes_are_renamed_merged_and_selected(tmp_path):
    voc_folder(tmp_path)
    assert open_dataset(tmp_path, classes=["Dog", "cat"]).records[0].labels.tolist() == [1, 0]
    assert open_dataset(tmp_path, rename={"cat": "pet", "dog": "pet"}).class_names == ["pet"]
    assert objects_of(open_dataset(tmp_path, rename={"cat": "dog", "dog": "cat"}, classes=["cat"])) == [
        ("cat", OBJECTS[1][1])
    ]


def test_a_models_classes_match_by_name(tmp_path):
    objects = [(name, [1, 1, 5, 5]) for name in ("aeroplane", "diningtable", "Person", "pedestrian", "猫")]
    dataset = open_dataset(write(tmp_path / "set.json", coco_json(objects=objects)), rename={"猫": "cat"})
    names = ["pedestrian", "person", "dining table", "kite", "airplane", "猫"]
    assert match_classes(names, dataset) == [3, 2, 1, -1, 0, 4]
    with pytest.raises(FastdetError, match=r"no class name is shared.*kite.*aeroplane"):
        match_classes(["kite"], dataset)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "val"}, "has no splits, so no 'val'"),
        ({"classes": ["cow"]}, "no class 'cow'; it has: cat, dog"),
        ({"classes": ["cat", "cat"]}, "selected twice"),
        ({"rename": {"cow": "cat"}}, "no class 'cow'"),
        ({"subset": 3}, "subset of 3 images from a set of 2"),
        ({"split": "val", "val_fraction": 1.0}, "between 0 and 1"),
        ({"images": "nowhere"}, "no such folder"),
    ],
)
def test_a_bad_option_is_explained(tmp_path, arguments, message):
    with pytest.raises(FastdetError, match=message):
        open_dataset(voc_folder(tmp_path, "ab"), **arguments)


def test_a_path_that_is_not_one_set_is_explained(tmp_path):
    with pytest.raises(FastdetError, match="no such file or folder"):
        open_dataset(tmp_path / "gone")
    write(tmp_path / "notes.txt", "hello")
    with pytest.raises(FastdetError, match="found no annotations in these formats"):
        open_dataset(tmp_path)
    voc_folder(tmp_path / "one")
    voc_folder(tmp_path / "two")
    with pytest.raises(FastdetError, match=r"several data sets.*one.*two"):
        open_dataset(tmp_path)


def test_an_oversized_file_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "a.xml").open("wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(FastdetError, match=r"a\.xml: larger than the limit of 256 MiB"):
        open_dataset(tmp_path / "a.xml")


def test_the_demo_set_has_bright_shapes_where_its_boxes_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()  # as a run's output folder might be called
    assert [len(open_dataset("demo", split)) for split in ("train", "val", "test")] == [128, 32, 32]
    dataset = pickle.loads(pickle.dumps(open_dataset("demo", "val")))
    assert min(row.boxes for row in check_dataset(dataset).classes) > 20
    for image, target in dataset:
        for x1, y1, x2, y2 in target["boxes"].long().tolist():
            assert image[:, (y1 + y2) // 2, (x1 + x2) // 2].min() > 120
    assert open_dataset(voc_folder(tmp_path / "demo").name).class_names == ["cat", "dog"]


def test_roboflows_copies_of_one_photograph_stay_on_one_side(tmp_path):
    names = [f"{photo}_jpg.rf.{copy}.jpg" for photo in range(20) for copy in "abc"]
    _, val = open_training_sets(write(tmp_path / "set.json", coco_json(names)))
    assert (len(val), len({record.image.name.split("_")[0] for record in val.records})) == (6, 2)
