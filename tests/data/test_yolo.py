import pytest

from fastdet.data import open_dataset, summarize
from fastdet.errors import FastdetError
from tests.data.samples import OBJECTS, YOLO, objects_of, picture, write

NAMES = "cat\ndog\n"
LAYOUTS = {
    "ultralytics": (
        "images/{}/a.jpg",
        "labels/{}/a.txt",
        {"pets.yaml": "path: ../datasets/pets\ntrain: images/train\nval: [images/val]\ntest:\nnames: {1: dog, 0: cat}"},
    ),
    "roboflow": (
        "{}/images/a.jpg",
        "{}/labels/a.txt",
        {"data.yaml": "\ufefftrain: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [cat, dog]"},
    ),
    "another machine's paths": (
        "Images/{}/a.PNG",
        "Labels/{}/a.TXT",
        {"data.yml": "train: C:\\pets\\images\\train\nval: /content/pets/images/val/\nnames:\n- cat\n- dog"},
    ),
    "darknet": (
        "obj_{}_data/a.jpg",
        "obj_{}_data/a.txt",
        {
            "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names",
            "obj.names": NAMES,
            "train.txt": "data/obj_train_data/a.jpg\n",
            "val.txt": "data/obj_val_data/a.jpg",
        },
    ),
    "lists alone": (
        "{}2/JPEGImages/a.jpg",
        "{}2/labels/a.txt",
        {"pets.names": NAMES, "train.txt": "./train2/JPEGImages/a.jpg", "val.txt": "val2\\JPEGImages\\a.jpg"},
    ),
    "no configuration": ("images/{}/a.jpg", "labels/{}/a.txt", {"labels/classes.txt": NAMES}),
    "a list of files": (
        "images/{}/a.jpg",
        "labels/{}/a.txt",
        {
            "data.yaml": "train: [images/train/a.jpg]\nval: val.txt\nnames: [cat, dog]",
            "val.txt": "# val\n./images/val/a.jpg",
        },
    ),
    "roboflow darknet": ("{}/a.jpg", "{}/a.txt", {"train/_darknet.labels": NAMES, "val/_darknet.labels": NAMES}),
}


def flat_set(root, labels, names=NAMES):
    picture(root / "a.jpg")
    write(root / "a.txt", labels)
    write(root / "classes.txt", names)
    return root


@pytest.mark.parametrize(("image", "label", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_inside_an_unpacked_archive(tmp_path, image, label, files):
    root = tmp_path / "données 1"
    for split, labels in (("train", YOLO), ("val", YOLO.splitlines()[1])):
        picture(root / image.format(split))
        write(root / label.format(split), labels)
    for name, content in files.items():
        write(root / name, content)
    assert objects_of(open_dataset(tmp_path, "train")) == OBJECTS
    assert objects_of(open_dataset(root, "val")) == OBJECTS[1:]
    assert objects_of(open_dataset(root / label.format("val"))) == OBJECTS[1:]
    assert len(open_dataset(root)) == 2


@pytest.mark.parametrize("train", ["images/train", "train.txt"])
def test_labels_exported_without_their_images(tmp_path, train):
    write(tmp_path / "export/data.yaml", f"train: {train}\nnames: [cat, dog]")
    write(tmp_path / "export/train.txt", "data/images/train/a.jpg")
    write(tmp_path / "export/labels/train/a.txt", YOLO)
    with pytest.raises(FastdetError, match=r"a\.jpg: the image is missing"):
        open_dataset(tmp_path / "export")
    picture(tmp_path / "photos/a.png")
    assert objects_of(open_dataset(tmp_path / "export", images=tmp_path / "photos")) == OBJECTS


@pytest.mark.parametrize(
    "labels",
    [
        YOLO.strip(),
        "\ufeff\r\n" + YOLO.replace("\n", " \r\n\r\n"),
        YOLO.replace("\n", "\r").replace(" ", "\t"),
        YOLO.replace(".", ","),
        YOLO.replace("\n", " 0.93\n"),
        YOLO.replace("\n", " 17\n"),
        YOLO.replace("\n", " 0.93 17\n"),
        YOLO.replace("\n", " 0.3 0.4 2 0 0 0\n"),
        "# checked\n" + YOLO,
        "0.0 .25 3.75e-1 +0.25 0.50\n1.0e+00 0.6875 0.5 0.375 0.5",
        "0 0.125 0.125 0.375 0.2 0.2 0.625\n1 0.5 0.25 0.875 0.25 0.875 0.75 0.5 0.75",
    ],
)
def test_labels_as_people_save_them_read_as_the_clean_file(tmp_path, labels):
    assert objects_of(open_dataset(flat_set(tmp_path, labels, "\ufeff cat\r\ndog \r\n\r\n"))) == OBJECTS


def test_overhang_is_clipped(tmp_path):
    dataset = open_dataset(flat_set(tmp_path, "0 0.5 0.5 1.0025 1.0025"))
    assert dataset.records[0].boxes.tolist() == [[0, 0, 80, 40]]


def test_an_empty_or_missing_label_file_is_an_image_with_no_objects(tmp_path):
    picture(flat_set(tmp_path, "") / "b.jpg")
    write(tmp_path / "orphan.txt", YOLO)
    summary = summarize(open_dataset(tmp_path))
    assert (summary.images, summary.empty_images) == (2, 2)
    assert [file.name for remark in summary.remarks for file in remark.files] == ["orphan.txt", "b.jpg"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 20 15 20 20", "20 looks like pixels"),
        ("2 0.5 0.5 0.1 0.1", "class 2 is past the 2 class names"),
        ("-1 0.5 0.5 0.1 0.1", "not a whole number"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a usable number"),
        ("0 0.5 0.5 0.1", "got 4 values"),
        ("0 0.5 nan 0.1 0.1", "'nan' is not a usable number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(FastdetError, match=rf"a\.txt, line 4: .*{cause}"):
        open_dataset(flat_set(tmp_path, f"{YOLO}\n{line}"))


def test_yaml_names_stay_text_and_keypoints_are_skipped(tmp_path):
    flat_set(tmp_path, YOLO.replace("\n", " 0.1 0.1 2 0.2 0.2 2\n"))
    write(tmp_path / "data.yaml", "train: .\nkpt_shape: [2, 3]\nnames: [no, 007]")
    assert objects_of(open_dataset(tmp_path)) == [("no", OBJECTS[0][1]), ("007", OBJECTS[1][1])]


def test_classes_without_names_are_numbers(tmp_path):
    (flat_set(tmp_path, YOLO) / "classes.txt").unlink()
    dataset = open_dataset(tmp_path)
    assert dataset.class_names == ["0", "1"] and "named by number" in dataset.notes[0].reason


def test_a_yaml_bomb_is_refused_without_expanding_it(tmp_path):
    levels = "".join(f"l{i + 1}: &l{i + 1} [{', '.join([f'*l{i}'] * 9)}]\n" for i in range(20))
    with pytest.raises(FastdetError, match=r"data\.yaml.*aliases"):
        open_dataset(write(tmp_path / "data.yaml", f"l0: &l0 x\n{levels}names: *l20\ntrain: ."))


def test_a_box_with_keypoints_is_never_read_as_a_polygon(tmp_path):
    with pytest.raises(FastdetError, match=r"a\.txt.*polygons, or boxes followed by keypoints"):
        open_dataset(flat_set(tmp_path, "0 .5 .5 .2 .25 .45 .45 1 0 0 0"))
    for setting, box in (("kpt_shape: [2, 3]", [32, 15, 48, 25]), ("task: segment", [0, 0, 80, 20])):
        write(tmp_path / "data.yaml", f"train: .\nnames: [cat]\n{setting}")
        assert objects_of(open_dataset(tmp_path)) == [("cat", box)]


def test_a_repeated_row_is_one_box(tmp_path):
    dataset = open_dataset(flat_set(tmp_path, YOLO * 2))
    assert objects_of(dataset) == OBJECTS and "the same as an earlier one" in dataset.notes[0].reason


def test_label_studios_export(tmp_path):
    picture(tmp_path / "images/a.jpg")
    write(tmp_path / "labels/a.txt", YOLO)
    write(tmp_path / "classes.txt", NAMES)
    write(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}], "info": {}})
    assert objects_of(open_dataset(tmp_path)) == OBJECTS


def test_a_configuration_with_a_count_and_no_names(tmp_path):
    (flat_set(tmp_path, YOLO) / "classes.txt").unlink()
    file = write(tmp_path / "pets.yaml", "train: .\nnc: 3")
    assert open_dataset(file).class_names == open_dataset(tmp_path).class_names == ["0", "1", "2"]


def test_the_folder_of_images_may_be_the_path_and_the_configuration_may_lie_apart(tmp_path):
    picture(tmp_path / "images/val/a.jpg")
    write(tmp_path / "labels/val/a.txt", YOLO)
    write(tmp_path / "classes.txt", NAMES)
    config = write(tmp_path / "configs/pets.yaml", "path: ..\nval: images/val\nnames: [cat, dog]")
    for path, split in ((tmp_path / "images", "val"), (tmp_path / "images/val", None), (config, "val")):
        assert objects_of(open_dataset(path, split)) == OBJECTS
