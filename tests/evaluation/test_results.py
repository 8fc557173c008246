from pathlib import Path

import pytest
import torch

from fastdet.data import open_dataset
from fastdet.errors import FastdetError
from fastdet.evaluation import coco_results, read_results
from tests.data.samples import coco_json, picture, voc_folder, write

FOUND = {
    "boxes": torch.tensor([[40.0, 10, 70, 30]] * 2),
    "scores": torch.tensor([0.5, 0.25]),
    "labels": torch.arange(2),
}
MODEL_CLASSES = ["dog", "kite"]
ROW = {"image_id": 7, "category_id": 13, "bbox": [40, 10, 30, 20], "score": 0.5}


@pytest.fixture
def labels_read(tmp_path):
    def read(rows, dataset):
        return [image["labels"].tolist() for image in read_results(write(tmp_path / "found.json", rows), dataset)]

    return read


def test_results_keep_the_annotation_files_own_ids(tmp_path):
    dataset = open_dataset(write(tmp_path / "set.json", coco_json(["a.jpg"])))
    rows = coco_results([FOUND], [Path("a.jpg")], MODEL_CLASSES, dataset=dataset)
    assert rows == [ROW | {"file_name": "a.jpg", "category_name": "dog"}]
    (image,) = read_results(write(tmp_path / "found.json", [ROW]), dataset)
    assert {key: value.tolist() for key, value in image.items()} == {
        "boxes": [[40, 10, 70, 30]],
        "scores": [0.5],
        "labels": [1],
    }


def test_without_a_set_ids_come_from_the_names():
    images = [Path(name) for name in ("000042.jpg", "a.jpg", "x/b.jpg", "y/b.jpg")]
    rows = coco_results([FOUND] * 4, images, MODEL_CLASSES, category_ids=[18, 38])
    assert [row["image_id"] for row in rows[::2]] == [42, "a", "x/b.jpg", "y/b.jpg"]
    assert [row["category_id"] for row in rows[:2]] == [18, 38]


def test_results_written_without_a_set_score_on_any_by_name(tmp_path, labels_read):
    dataset = open_dataset(voc_folder(tmp_path, "abc", val="ab"), "val")
    rows = coco_results([FOUND] * 2, [Path("b.png"), tmp_path / "JPEGImages/c.jpg"], MODEL_CLASSES)
    assert labels_read(rows, dataset) == [[], [1]]


def test_equal_file_names_are_told_apart_by_their_folders(tmp_path, labels_read):
    dataset = open_dataset(write(tmp_path / "set.json", coco_json(["x/a.jpg", "y/a.jpg"])))
    assert labels_read([ROW | {"file_name": "C:\\photos\\y\\a.jpg"}], dataset) == [[], [1]]
    with pytest.raises(FastdetError, match="could be either"):
        labels_read([ROW | {"file_name": "a.jpg"}], dataset)


@pytest.mark.parametrize("image_id", ["2007_000027", 2007000027, "2007_000027.jpg"])
def test_other_tools_ids_for_a_set_that_has_none(tmp_path, labels_read, image_id):
    dataset = open_dataset(voc_folder(tmp_path, ["000005", "2007_000027"]))
    rows = [ROW | {"image_id": image_id, "category_id": 1}, ROW | {"image_id": 5, "category_id": 0}]
    assert labels_read(rows, dataset) == [[0], [1]]


def test_images_and_classes_that_were_not_selected_are_skipped(tmp_path, labels_read):
    dataset = open_dataset(write(tmp_path / "set.json", coco_json("ab")), classes=["dog"], subset=1)
    rows = [ROW | {"image_id": image, "category_id": category} for image in (7, "8") for category in (3, 13)]
    assert labels_read(rows, dataset) == [[0]]
    assert labels_read([], dataset) == [[]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([ROW, ROW | {"image_id": 1}], "detection number 2: image_id 1 is not in the data set"),
        ([ROW | {"category_id": 1}], "category_id 1 is not among the data set's: 3, 13"),
        ([ROW | {"file_name": "z.jpg"}], "none of its images"),
        ([ROW | {"score": float("nan")}], "not a usable number"),
        ([ROW | {"bbox": [5, 5, -1, 2]}], "negative width"),
        ([{"image_id": 7, "category_id": 3}], "'bbox' is missing"),
        ([[7, 3]], "not laid out"),
        ({"annotations": []}, "must be a JSON list"),
    ],
)
def test_bad_results_are_named_with_the_cause(tmp_path, labels_read, rows, cause):
    with pytest.raises(FastdetError, match=rf"found\.json.*{cause}"):
        labels_read(rows, open_dataset(write(tmp_path / "set.json", coco_json())))


@pytest.mark.parametrize(
    ("name", "credited"),
    [
        ("/old/day/JPEGImages/a.jpg", True),
        ("copy/a.jpg", True),
        ("/old/night/JPEGImages/a.jpg", False),
        ("gone/a.jpg", False),
        ("night/a.jpg", False),
    ],
)
def test_a_namesake_in_another_folder_is_not_credited(tmp_path, monkeypatch, labels_read, name, credited):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "copy/a.jpg"), picture(tmp_path / "night/a.jpg", colour="black")
    rows = [ROW | {"file_name": file, "category_id": 1} for file in (name, "b.jpg")]
    assert labels_read(rows, open_dataset(voc_folder(tmp_path / "day", "ab"))) == [[1] * credited, [1]]
