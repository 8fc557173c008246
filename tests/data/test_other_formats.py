"""CVAT's XML, LabelMe, KITTI and VisDrone."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from fastdet.data import DataSource, check_dataset, open_dataset, open_training_sets
from fastdet.data.formats.visdrone import half_inside
from fastdet.data.identity import digests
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
        'mask left="10" top="5" width="19" height="19" rle="0, 400"',
        'mask left="8" top="4" width="30" height="30" rle="32, 20, 550, 3, 295"',
        'mask left="10" top="0" width="20" height="30" rle="115, 10, 370, 1, 104"',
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
        (
            "a.txt",
            f"Car 0 0 0 10 5 30 25 {POSE}\nZone 1 0 0 0 10 15 30 25 {POSE}",
            "line 2: cannot tell whether 1 ends",
        ),
        (
            "a.txt",
            f"Car 0 0 0 10 5 30 25 {POSE}\nCar ? 0 0 10 5 30 25 {POSE} 0.9",
            "line 2: 'Car \\?' is followed by no",
        ),
        ("a.txt", f"Car 0 0 0 10 5 30 25 {POSE}\n0 1 Car 0 0 0 10 5 30 25 {POSE}", "line 2: .*tracking labels"),
        ("a.txt", "10,5,20,20,1,4,0,1\n10,5,20,20,1,12,0,1", "line 2: .*a class from 0 to 11"),
        ("a.json", {"shapes": [{"label": "a", "points": [[1, "x"]]}]}, "shape 1: 'x' is not a usable number"),
        ("a.xml", cvat('<image name="a.jpg"><box label="cat" xtl="1"/></image>'), "image a.jpg: 'ytl' is missing"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, name, content, cause):
    with pytest.raises(FastdetError, match=rf"{name}, {cause}"):
        open_dataset(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "score"), [("Towed Object", ""), ("Route 66", ""), ("Class 2 truck", " 0.93"), ("Car", " 1")]
)
def test_a_kitti_class_may_be_several_words(tmp_path, name, score):
    write(tmp_path / "label_2/a.txt", f"{name} 0 0 -10 40 20 90 70 {POSE}{score}")
    dataset = open_dataset(tmp_path)
    (record,) = dataset.records
    assert (dataset.class_names[record.labels[0]], record.boxes.tolist()) == (name, [[40, 20, 90, 70]])


def encoded(image, kind="JPEG"):
    image.save(content := io.BytesIO(), kind)
    return base64.b64encode(content.getvalue()).decode()


def labelme(path, shown=None, shapes=None):
    shapes = shapes or [{"label": "cat", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}]
    data = shown and encoded(Image.new("RGB", (WIDTH, HEIGHT), shown))
    return {"shapes": shapes, "imagePath": path, "imageData": data, "imageHeight": HEIGHT, "imageWidth": WIDTH}


@pytest.mark.parametrize(
    ("shown", "outcome"),
    [("red", "1.png"), ("blue", "2.jpg"), ("green", "is not the picture in imageData"), (None, "own name means")],
)
def test_a_renumbered_labelme_file_goes_with_the_picture_that_it_holds(tmp_path, shown, outcome):
    picture(tmp_path / "1.png", colour="red"), picture(tmp_path / "2.jpg", colour="blue")
    write(tmp_path / "1.json", labelme("2.jpg", shown))
    if (tmp_path / outcome).exists():
        assert open_dataset(tmp_path).records[0].image == tmp_path / outcome
    else:
        with pytest.raises(FastdetError, match=rf"1\.json: .*{outcome}"):
            open_dataset(tmp_path)


def test_a_labelme_picture_may_exist_only_in_its_file_and_is_known_by_its_own_bytes(tmp_path):
    write(tmp_path / "a.json", labelme("a.jpg", "red"))
    dataset = open_dataset(tmp_path)
    assert [remark.reason for remark in check_dataset(dataset).remarks] == ["images read from their annotation file"]
    assert objects_of(dataset) == OBJECTS[:1] and dataset[0][0][:, 0, 0].tolist() == pytest.approx([255, 0, 0], abs=2)
    before = digests(dataset)
    write(tmp_path / "a.json", labelme("a.jpg", "red") | {"shapes": []})
    assert digests(open_dataset(tmp_path)) == before


def test_a_large_labelme_file_with_sorted_keys_is_recognised(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (300, 300, 3), np.uint8))
    content = labelme("a.jpg", shapes=[{"label": "cat", "points": [BOX[:2], BOX[2:]] * 9000}])
    write(tmp_path / "a.json", json.dumps(content | {"imageData": encoded(noise, "PNG")}, sort_keys=True))
    assert open_dataset(tmp_path).records[0].boxes.tolist() == [BOX]


def test_other_json_among_labelmes_is_left_out_and_a_named_format_says_what_is_wrong(tmp_path):
    write(tmp_path / "a.json", '{"version": "5.0", "sha')
    with pytest.raises(FastdetError, match=r"a\.json: not valid JSON"):
        open_dataset(tmp_path, format="labelme")
    write(tmp_path / "a.json", labelme("a.jpg", "red"))
    write(tmp_path / "detections.json", [{"image_id": "a", "category_id": 0, "bbox": BOX, "score": 1}])
    write(tmp_path / "run/run.json", {"model": "ssd300"})
    assert ids_of(open_dataset(tmp_path)) == ["a"]


@pytest.mark.parametrize(
    ("filled", "box"), [(None, [10, 10, 14, 14]), ((0, 0, 4, 4), [10, 10, 14, 14]), ((1, 0, 3, 2), [11, 10, 13, 12])]
)
def test_a_labelme_mask_has_inclusive_corners(tmp_path, filled, box):
    (bitmap := Image.new("L", (4, 4))).paste(1, filled or (0, 0, 0, 0))
    shape = {
        "label": "a",
        "shape_type": "mask",
        "points": [[10, 10], [13, 13]],
        "mask": filled and encoded(bitmap, "PNG"),
    }
    assert open_dataset(write(tmp_path / "a.json", labelme("a.jpg", shapes=[shape]))).records[0].boxes.tolist() == [box]


CVAT_BOX = 'xtl="10" ytl="5" xbr="30" ybr="25"'


def test_cvats_classes_are_its_declared_labels_without_tags_and_skeletons_points(tmp_path):
    labels = (
        "<name>MS</name>",
        "<name>ms</name>",
        "<name>night</name><type>tag</type>",
        "<name>eye</name><parent>MS</parent>",
    )
    meta = f"<meta><task><labels>{''.join(f'<label>{label}</label>' for label in labels)}</labels></task></meta>"
    image = f'<image name="a.jpg"><box label="ms" {CVAT_BOX}/><box label="MS" {CVAT_BOX}/><tag label="night"/></image>'
    dataset = open_dataset(write(tmp_path / "a.xml", f"<annotations>{meta}{image}</annotations>"))
    assert (dataset.class_names, dataset.records[0].labels.tolist()) == (["MS", "ms"], [1, 0])


def cvat_videos(body, count=2, frames="<size>10</size>"):
    tasks = "".join(f"<task><id>{key}</id><mode>interpolation</mode>{frames}</task>" for key in range(count))
    return f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{body}</annotations>"


def test_cvats_videos_exported_for_images_are_held_out_whole(tmp_path):
    images = "".join(
        f'<image name="frame_{n:06}" task_id="{n // 10}"><box label="cat" {CVAT_BOX}/></image>' for n in range(30)
    )
    train, val = open_training_sets(write(tmp_path / "annotations.xml", cvat_videos(images, 3)))
    assert (len(train), len(val), len({record.clip for record in val.records})) == (20, 10, 1)


def test_cvats_frames_count_without_a_track_unless_they_were_deleted(tmp_path):
    frames = "<size>3</size><start_frame>1</start_frame><stop_frame>5</stop_frame><frame_filter>step=2</frame_filter>"
    track = f'<track label="cat" task_id="1"><box frame="10" {CVAT_BOX}/></track>'
    file = write(tmp_path / "annotations.xml", cvat_videos(track, frames=frames))
    objects = {record.id[-2:]: len(record.labels) for record in open_dataset(file).records}
    assert objects == {"01": 0, "03": 0, "05": 0, "08": 0, "10": 1, "12": 0}
    for number in (1, 5, 10):
        picture(tmp_path / f"images/frame_{number:06}.PNG")
    assert [record.clip for record in open_dataset(file).records] == ["task 0", "task 0", "task 1"]


def test_cvats_meta_is_searched_once_however_many_tracks_there_are(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr("fastdet.data.formats.cvat.parse_size", lambda *sides: sizes.append(sides))
    tracks = "".join(f'<track label="cat"><box frame="{n}" {CVAT_BOX}/></track>' for n in range(500))
    assert (len(open_dataset(write(tmp_path / "a.xml", cvat(tracks)))), len(sizes)) == (500, 1)


def test_detections_among_bdd100ks_files_are_no_annotations(tmp_path):
    write(
        tmp_path / "a.json",
        {"name": "a.jpg", "labels": [{"category": "car", "box2d": {"x1": 1, "y1": 1, "x2": 9, "y2": 9}}]},
    )
    write(tmp_path / "detections-2.json", [{"image_id": "a", "category_id": 0, "bbox": BOX, "score": 1}])
    assert ids_of(open_dataset(tmp_path)) == ["a"]


def test_two_cvat_images_of_one_name_are_an_error(tmp_path):
    with pytest.raises(FastdetError, match=r"a\.xml: lists two images named 'a\.jpg'"):
        open_dataset(write(tmp_path / "a.xml", cvat('<image name="a.jpg"/>' * 2)))


def test_visdrone_drops_objects_and_detections_that_lie_half_in_its_ignored_regions_together(tmp_path):
    regions, objects = "40,1,40,6,0,0,0,0\n40,12,40,6,0,0,0,0", "10,5,20,20,1,4,0,1\n50,1,20,20,1,4,0,1"
    dataset = open_dataset(write(tmp_path / "a.txt", f"{regions}\n{objects}\n5,2,30,30,0,11,0,0"))
    found = {
        "boxes": torch.tensor([[42, 1, 62, 21], BOX]),
        "scores": torch.tensor([0.9, 0.8]),
        "labels": torch.tensor([3, 3]),
    }
    scores = evaluate(dataset, [found])
    assert dataset.records[0].boxes.tolist() == [BOX] and (scores.ap, scores.voc12_map) == pytest.approx((1, 1))


def test_the_share_in_visdrones_regions_is_that_of_a_map_of_pixels():
    generator = np.random.default_rng(0)
    boxes, regions = (generator.integers(1, 30, (count, 4)) for count in (500, 5))
    ignored = np.zeros((61, 61), bool)  # from 1, with a region's last row and column inside it
    for x, y, width, height in regions:
        ignored[y : y + height + 1, x : x + width + 1] = True
    wanted = [ignored[y + 1 : y + height + 1, x + 1 : x + width + 1].mean() >= 0.5 for x, y, width, height in boxes]
    corners = (np.hstack([each[:, :2], each[:, :2] + each[:, 2:]]) for each in (boxes, regions))
    assert half_inside(*corners).tolist() == wanted and 50 < sum(wanted) < 450
