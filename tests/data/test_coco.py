import json

import pytest

from fastdet.data import DataSource, open_dataset
from fastdet.errors import FastdetError
from tests.data.samples import OBJECTS, coco_json, ids_of, objects_of, picture, write


@pytest.fixture(autouse=True, params=["small", "large"])
def _either_decoder(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr("fastdet.data.formats.coco._LARGE_BYTES", 0)


@pytest.mark.parametrize(
    ("annotations", "folder", "file_name"),
    [
        ("annotations/instances_{}2017.json", "{}2017", "a.jpg"),
        ("annotations/instances_{}2017.json", "images/{}2017", "a.jpg"),
        ("annotations/instances_{}.json", "images/{}", "a.jpg"),
        ("{}/_annotations.coco.json", "{}", "a.jpg"),
        ("{}/labels.json", "{}/data", "a.jpg"),
        ("{}/annotations/result.json", "{}/images", "images\\a.jpg"),
        ("my_{}_set.json", "{}", "/home/someone/photos/A.JPG"),
    ],
)
def test_layouts_keep_each_split_with_its_own_images(tmp_path, annotations, folder, file_name):
    for split in ("train", "val"):
        write(tmp_path / annotations.format(split), coco_json([file_name]))
        picture(tmp_path / folder.format(split) / "a.jpg")
    for split in ("train", "val"):
        for dataset in (open_dataset(tmp_path, split), open_dataset(tmp_path / annotations.format(split))):
            assert dataset.records[0].image == tmp_path / folder.format(split) / "a.jpg"
            assert objects_of(dataset) == OBJECTS


def test_other_json_files_are_not_splits(tmp_path):
    for name in ("instances_val2017", "captions_val2017", "person_keypoints_train2017"):
        write(tmp_path / f"annotations/{name}.json", coco_json())
    write(tmp_path / "test_results.json", [{"image_id": 7}])
    assert DataSource(tmp_path).splits == ["val2017"]


def test_a_split_that_could_be_two_files_is_refused(tmp_path):
    for name in ("train2014", "train2017", "big_val", "small_val"):
        write(tmp_path / f"{name}.json", coco_json())
    with pytest.raises(FastdetError, match="could be any of: train2014, train2017"):
        open_dataset(tmp_path, "train")
    with pytest.raises(FastdetError, match=r"no split 'val'.*big_val, small_val"):
        open_dataset(tmp_path, "val")


def test_defaults_flags_and_the_files_own_ids(tmp_path):
    content = coco_json()
    content["images"][0]["id"] = "x7"
    content["categories"].reverse()
    content["annotations"][0] |= {"image_id": "x7", "category_id": "3", "bbox": ["10", 5.0, "2e1", 20]}
    content["annotations"][1] |= {"image_id": "x7", "iscrowd": True, "area": 55, "bbox": []}
    content["annotations"][1]["segmentation"] = [[40, 10, 70, 12, 50, 30]]
    picture(tmp_path / "a.jpg")
    dataset = open_dataset(write(tmp_path / "set.json", "\ufeff" + json.dumps(content, indent=1).replace("\n", "\r\n")))
    assert (ids_of(dataset), dataset.category_ids, objects_of(dataset)) == (["x7"], [3, 13], OBJECTS)
    assert (dataset.records[0].area.tolist(), dataset[0][1]["iscrowd"].tolist()) == ([400, 55], [False, True])


def test_roboflows_project_entry_is_not_a_class(tmp_path):
    content = coco_json()
    children = [category | {"supercategory": "cat"} for category in content["categories"]]
    content["categories"] = [{"id": 0, "name": "cat", "supercategory": "none"}, *children]
    dataset = open_dataset(write(tmp_path / "set.json", content))
    assert (dataset.class_names, dataset.category_ids) == (["cat", "dog"], [3, 13])


def test_images_kept_elsewhere(tmp_path):
    picture(tmp_path / "far/away/a.jpg")
    file = write(tmp_path / "labels/set.json", coco_json())
    assert objects_of(open_dataset(file, images=tmp_path / "far/away")) == OBJECTS


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"image_id": 99}, "annotation number 2: image_id 99 is not among"),
        ("annotations", {"category_id": 4}, "annotation number 2: category_id 4 is not among"),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox must be"),
        ("annotations", {"bbox": [1, 2, None, 4]}, "None is not a usable number"),
        ("annotations", {"bbox": [1, 2, 10**400, 4]}, "too large"),
        ("images", {"id": 7}, "an earlier image has the id 7"),
        ("images", {"width": "wide"}, "image number 2: 'wide' is not a usable number"),
        ("categories", {"name": None}, "class name is empty"),
        ("categories", {"name": "a\x1b[2J"}, "control character"),
    ],
)
def test_a_bad_entry_is_named_with_the_cause(tmp_path, section, change, cause):
    content = coco_json(["a.jpg", "b.jpg"])
    content[section][1] |= change
    with pytest.raises(FastdetError, match=rf"set\.json.*{cause}"):
        open_dataset(write(tmp_path / "set.json", content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"images": [', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ({"images": [], "annotations": []}, "'categories' is missing"),
        ({"images": 3, "categories": []}, "not laid out"),
        ([{"image_id": 1}], "detection results"),
        ("42", "neither COCO"),
        (b'{"images": "\xe9"}', "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(FastdetError, match=rf"set\.json.*{cause}"):
        open_dataset(write(tmp_path / "set.json", content))


def test_cvats_rotation_turns_the_box(tmp_path):
    content = coco_json(objects=[("cat", [20, 35, 80, 45])])
    content["annotations"][0]["attributes"] = {"rotation": 90.0}
    assert open_dataset(write(tmp_path / "set.json", content)).records[0].boxes.tolist() == [[45, 10, 55, 70]]


def test_boxes_in_fractions_are_refused(tmp_path):
    with pytest.raises(FastdetError, match=r"set\.json.*look like fractions"):
        open_dataset(write(tmp_path / "set.json", coco_json(objects=[("cat", [0.5, 0.25, 1.1, 0.75])])))


def test_a_repeated_annotation_counts_once_but_not_one_with_another_mask(tmp_path):
    content = coco_json(objects=OBJECTS * 3)
    content["annotations"][-1]["area"] = 55
    dataset = open_dataset(write(tmp_path / "set.json", content))
    assert (dataset.records[0].area.tolist(), dataset.notes[-1].amount) == ([400, 600, 55], 3)
