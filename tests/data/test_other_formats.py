"""CVAT's XML, LabelMe, KITTI and VisDrone."""

import pytest
import torch

from fastdet.data import DataSource, open_dataset, open_training_sets
from fastdet.errors import FastdetError
from fastdet.evaluation import evaluate
from tests.data.samples import HEIGHT, OBJECTS, WIDTH, ids_of, objects_of, picture, write

BOX = OBJECTS[0][1]
POSE = "1.5 1.6 3.7 -16.5 2.4 58.5 1.57"


def cvat(body):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("dog", "cat"))
    return f"<annotations><meta><task><labels>{labels}</labels></task></meta>{body}</annotations>"


@pytest.mark.parametrize(
    "shape",
    [
        'box xtl="10" ytl="5" xbr="30" ybr="25"',
        'box xtl="10" ytl="5" xbr="30" ybr="25" rotation="270.0"',
        'polygon points="10,20;30,5;22,25"',
        'mask left="10" top="5" width="20" height="20" rle="0, 400"',
        'ellipse cx="20" cy="15" rx="10" ry="10" rotation="45"',
    ],
)
def test_cvats_shapes_in_a_project_with_subsets(tmp_path, shape):
    shapes = f'<{shape} label="cat"/><points label="dog" points="1,1"/><tag label="dog"/>'
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    write(
        tmp_path / "annotations.xml",
        cvat("".join(f'<image name="a.jpg" subset="{s}" {size}>{shapes}</image>' for s in ("Train", "Validation"))),
    )
    images = [picture(tmp_path / f"images/{subset}/a.jpg") for subset in ("Train", "Validation")]
    for dataset, image in zip(open_training_sets(tmp_path), images, strict=True):
        assert (objects_of(dataset), dataset.class_names, dataset.records[0].image) == (
            OBJECTS[:1],
            ["dog", "cat"],
            image,
        )
        assert "shapes left out" in dataset.notes[0].reason


def test_cvats_tracks(tmp_path):
    boxes = "".join(f'<box frame="{n}" outside="{n // 2}" xtl="10" ytl="5" xbr="30" ybr="25"/>' for n in range(3))
    picture(tmp_path / "images/frame_000001.PNG")
    dataset = open_dataset(write(tmp_path / "annotations.xml", cvat(f'<track label="cat">{boxes}</track>')))
    assert (ids_of(dataset), objects_of(dataset, 1)) == (["frame_000000", "frame_000001"], OBJECTS[:1])


@pytest.mark.parametrize(("path", "image"), [("..\\photos\\x.jpg", "photos/x.jpg"), ("renamed.jpg", "json/a.jpg")])
def test_labelmes_shapes_and_groups(tmp_path, path, image):
    shapes = [
        {"label": "a", "shape_type": "rectangle", "points": [[30, 25], [10, 5]], "group_id": None},
        {"label": "b", "shape_type": "circle", "points": [[20, 15], [26, 23]]},
        {"label": "c", "shape_type": "polygon", "points": [[10, 5], [12, 9], [11, 7]], "group_id": 1},
        {"label": "c", "points": [[30, 25], [28, 20], [29, 22]], "group_id": 1},
        {"label": "d", "shape_type": "point", "points": [[1, 1]]},
    ]
    write(tmp_path / "json/a.json", {"shapes": shapes, "imagePath": path, "imageHeight": HEIGHT, "imageWidth": WIDTH})
    picture(tmp_path / image)
    dataset = open_dataset(tmp_path)
    assert (dataset.format, objects_of(dataset)) == ("LabelMe", [(name, BOX) for name in "abc"])


def test_kitti_with_its_lists_whose_test_images_have_no_labels(tmp_path):
    for name, split in (("000000", "train"), ("000001", "val")):
        write(tmp_path / f"training/label_2/{name}.txt", f"Cyclist 0.00 0 1.85 10 5 30 25 {POSE}\n")
        write(tmp_path / f"training/calib/{name}.txt", "P0: " + "7.2e+02 " * 12)
        write(tmp_path / f"ImageSets/{split}.txt", name)
        for folder in ("training/image_2", "training/image_3", "testing/image_2"):
            picture(tmp_path / f"{folder}/{name}.png")
    write(tmp_path / "ImageSets/test.txt", "000000")
    val = open_dataset(tmp_path, "val")
    assert (objects_of(val), val.records[0].image) == ([("Cyclist", BOX)], tmp_path / "training/image_2/000001.png")
    assert (DataSource(tmp_path).splits, len(val.class_names)) == (["train", "val"], 8)


def test_visdrones_folders(tmp_path):
    for split in ("train", "val", "test-dev"):
        write(tmp_path / f"VisDrone2019-DET-{split}/annotations/a.txt", "10,5,20,20,1,4,0,1,\r\n")
        picture(tmp_path / f"VisDrone2019-DET-{split}/images/a.jpg")
    for dataset in (open_dataset(tmp_path, "val"), open_dataset(tmp_path / "VisDrone2019-DET-val")):
        assert (objects_of(dataset), dataset.category_ids[3]) == ([("car", BOX)], 4)
        assert dataset.records[0].image == tmp_path / "VisDrone2019-DET-val/images/a.jpg"


@pytest.mark.parametrize(
    "rows",
    [f"Car 0 0 0 10 5 30 25 {POSE}\nDontCare -1 -1 -10 40 0 80 40 {POSE}", "10,5,20,20,1,4,0,1\n40,0,40,40,0,0,0,0"],
)
def test_a_detection_in_an_ignored_region_is_no_false_alarm(tmp_path, rows):
    picture(tmp_path / "a.jpg")
    dataset = open_dataset(write(tmp_path / "a.txt", rows))
    (label,) = dataset[0][1]["labels"]
    found = {
        "boxes": torch.tensor([[45, 5, 55, 15], BOX]),
        "scores": torch.tensor([0.9, 0.8]),
        "labels": label.repeat(2),
    }
    scores = evaluate(dataset, [found])
    assert (scores.ap, scores.voc12_map) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", f"Car 0 0 0 10 5 30 25 {POSE}\nCar 0 0 0 10 5", "line 2: expected a class and 14 numbers"),
        ("a.txt", "10,5,20,20,1,4,0,1\n10,5,20,20,1,12,0,1", "line 2: .*a class from 0 to 11"),
        ("a.json", {"shapes": [{"label": "a", "points": [[1, "x"]]}]}, "shape 1: 'x' is not a usable number"),
        ("a.xml", cvat('<image name="a.jpg"><box label="cat" xtl="1"/></image>'), "image a.jpg: 'ytl' is missing"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, name, content, cause):
    with pytest.raises(FastdetError, match=rf"{name}, {cause}"):
        open_dataset(write(tmp_path / name, content))
