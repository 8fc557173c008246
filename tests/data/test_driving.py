"""BDD100k and Cityscapes."""

import pytest

from fastdet.data import DataSource, open_dataset, open_training_sets
from tests.data.samples import HEIGHT, WIDTH, ids_of, objects_of, picture, write

BOX = [10, 5, 30, 25]
RTTS = ["person", "car", "bus", "bicycle", "motorbike"]


def labels(*categories):
    box = dict(zip(("x1", "y1", "x2", "y2"), [10, 5, 29, 24], strict=True))  # the last pixels inside BOX
    return [*({"category": name, "box2d": box} for name in categories), {"category": "lane", "poly2d": []}]


OLD, NEW = labels("person", "rider", "bike", "motor", "truck"), labels("pedestrian", "rider", "bicycle", "motorcycle")
LAYOUTS = {
    "2018": ("labels/bdd100k_labels_images_{}.json", [{"name": "a.jpg", "labels": OLD}], "images/100k/{}/a.jpg"),
    "2020": ("labels/det_20/det_{}.json", [{"name": "a.jpg", "labels": NEW}], "images/100k/{}/a.jpg"),
    "scalabel": ("{}.json", {"frames": [{"name": "a.jpg", "labels": NEW}], "config": {}}, "{}/a.jpg"),
    "per image": ("labels/100k/{}/a.json", {"name": "a", "frames": [{"objects": OLD}]}, "images/100k/{}/a.jpg"),
    "per image, side by side": ("100k/{}/a.json", {"name": "a", "frames": [{"objects": OLD}]}, "100k/{}/a.jpg"),
    "per video": (
        "labels/box_track_20/{}/v.json",
        [{"name": "a.jpg", "videoName": "v", "labels": NEW}],
        "images/track/{}/v/a.jpg",
    ),
}


@pytest.mark.parametrize(("file", "content", "image"), LAYOUTS.values(), ids=LAYOUTS)
def test_bdd100k_layouts_map_to_rtts(tmp_path, file, content, image):
    for split in ("train", "val"):
        write(tmp_path / file.format(split), content)
        picture(tmp_path / image.format(split))
    dataset = open_dataset(tmp_path, "val", classes="rtts")
    assert (dataset.class_names, dataset.records[0].image) == (RTTS, tmp_path / image.format("val"))
    assert objects_of(dataset) == [(name, BOX) for name in ("person", "person", "bicycle", "motorbike")]
    assert len(open_dataset(tmp_path, "train").class_names) == 10


def test_bdd100k_crowds_look_alikes_and_unlabelled_frames(tmp_path):
    objects = labels("car", "car", "other vehicle")
    objects[2]["box2d"] = objects[2]["box2d"] | {"x1": 0}
    objects[1]["attributes"] = {"crowd": True}
    frames = [{"name": "a.jpg", "labels": objects}, {"name": "b.jpg", "labels": None}, {"name": "c.jpg"}]
    dataset = open_dataset(write(tmp_path / "frames.json", frames))
    assert [record.iscrowd.tolist() for record in dataset.records] == [[False, True, True], [], []]
    assert {dataset.class_names[label] for label in dataset.records[0].labels} == {"car"}


@pytest.fixture
def cityscapes(tmp_path):
    polygon = [[10, 20], [30, 5], [22, 25]]
    objects = [{"label": name, "polygon": polygon} for name in ("sky", "rider", "cargroup", "truck", "motorcycle")]
    objects.append({"label": "car", "polygon": polygon, "deleted": 1})
    content = {"imgHeight": HEIGHT, "imgWidth": WIDTH, "objects": objects}
    write(tmp_path / "gtFine_trainvaltest/gtFine/val/ulm/ulm_01_gtFine_polygons.json", content)
    for beta in ("0.01", "0.02"):
        picture(tmp_path / f"leftImg8bit_foggy/val/ulm/ulm_01_leftImg8bit_foggy_beta_{beta}.png")
    return tmp_path


def test_cityscapes_boxes_come_from_polygons_with_rtts_classes(cityscapes):
    clear = picture(cityscapes / "leftImg8bit/val/ulm/ulm_01_leftImg8bit.png")
    dataset = open_dataset(cityscapes, "val")
    assert (dataset.class_names, [record.image for record in dataset.records]) == (RTTS, [clear])
    assert objects_of(dataset) == [("person", BOX), ("car", BOX), ("motorbike", BOX)]
    assert dataset[0][1]["iscrowd"].tolist() == [False, True, False]
    assert objects_of(open_dataset(cityscapes, "val", classes=["truck"])) == [("truck", BOX)]
    assert objects_of(open_dataset(dataset.records[0].source)) == objects_of(dataset)


def test_foggy_cityscapes_has_a_split_for_each_density(cityscapes):
    assert DataSource(cityscapes).splits == ["val", "val_foggy", "val_foggy_0.01", "val_foggy_0.02"]
    assert ids_of(open_dataset(cityscapes, "val_foggy_0.02")) == ["ulm_01_leftImg8bit_foggy_beta_0.02"]
    assert len(open_dataset(cityscapes, "val_foggy")) == len(open_dataset(cityscapes, "val")) == 2


@pytest.mark.parametrize(
    ("rename", "names", "objects"),
    [
        ({"car": "vehicle"}, ["person", "vehicle", *RTTS[2:]], ["person", "vehicle", "motorbike"]),
        ({"motorcycle": "bicycle"}, RTTS[:4], ["person", "car", "bicycle"]),
        ({"truck": "car"}, RTTS, ["person", "car", "car", "motorbike"]),
    ],
)
def test_renaming_a_class_of_cityscapes_changes_no_other(cityscapes, rename, names, objects):
    dataset = open_dataset(cityscapes, "val", rename=rename)
    assert (dataset.class_names, [name for name, _ in objects_of(dataset)]) == (names, objects)


@pytest.mark.parametrize("videos", [1, 2, 20])
def test_whole_clips_are_held_out_or_else_the_end_of_the_only_one(tmp_path, videos):
    frames = [{"name": f"{v}-{n}.jpg", "videoName": str(v), "labels": NEW} for v in range(videos) for n in range(10)]
    train, val = open_training_sets(write(tmp_path / "frames.json", frames))
    if videos == 1:
        assert ids_of(val) == ["0-9"] and "of one clip" in val.notes[-1].reason
    else:
        assert {record.clip for record in train.records}.isdisjoint(record.clip for record in val.records)
        assert len(val) == max(videos, 10)
