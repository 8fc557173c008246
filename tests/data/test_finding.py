"""Paths mean what they say, repairs are unique and noted, and splits never share images by accident."""

import random
from pathlib import Path

import pytest

from fastdet import data
from fastdet.data import check_dataset, open_dataset, open_training_sets, summarize
from fastdet.data.formats.yolo_files import label_path
from fastdet.errors import FastdetError
from tests.data.samples import OBJECTS, YOLO, coco_json, objects_of, picture, voc_folder, voc_xml, write


def labelled(folder, names):
    """YOLO images in `folder`, with their labels."""
    for name in names:
        write(Path(label_path(str(folder)), f"{name}.txt"), YOLO)
    return [picture(folder / f"{name}.jpg") for name in names]


def config(folder, **entries):
    return write(folder / "data.yaml", "".join(f"{k}: {v}\n" for k, v in {"names": "[cat, dog]", **entries}.items()))


def images_of(dataset):
    return [record.image for record in dataset.records]


def reasons(dataset):
    return " | ".join(note.reason for note in dataset.notes)


def test_a_path_that_exists_as_written_is_read_and_needs_no_note(tmp_path):
    day, night = (labelled(tmp_path / f"{time}/images", "ab") for time in ("day", "night"))
    train, val = open_training_sets(config(tmp_path / "day", train="images", val="../night/images"))
    assert (images_of(train), images_of(val), train.notes) == (day, night, [])


def test_two_lost_splits_do_not_collapse_into_their_parent(tmp_path):
    expected = [labelled(tmp_path / "set/images/train", "abcd"), labelled(tmp_path / "set/images/val", "ab")]
    sets = open_training_sets(config(tmp_path / "set", train="../train/images", val="../valid/images"))
    assert list(map(images_of, sets)) == expected
    assert "'../valid/images' does not exist: read as" in reasons(sets[1])


@pytest.mark.parametrize(
    ("folder", "train", "val"),
    [
        ("images", "images", "valid/images"),
        ("train/images", "../train/images", "../valid/images"),
        ("images/train", "images/train", "images/val"),
        ("day/images", "/old/day/images", "/old/night/images"),
    ],
)
def test_an_absent_validation_split_is_noted_and_replaced_by_a_tenth(tmp_path, folder, train, val):
    everything = labelled(tmp_path / "set" / folder, "abcdefghij")
    labelled(tmp_path / "set/backup/val", "ab")
    sets = open_training_sets(config(tmp_path / "set", train=train, val=val, test="../test/images"))
    assert (sorted(images_of(sets[0]) + images_of(sets[1])), len(sets[1])) == (everything, 1)
    assert f"there is no split 'val': {val!r} does not exist" in reasons(sets[0])
    with pytest.raises(FastdetError, match=r"no split 'val'.*does not exist"):
        open_dataset(tmp_path / "set", "val")


def test_another_machines_path_is_found_beside_the_configuration(tmp_path):
    expected = labelled(tmp_path / "data/images/train", "ab")
    labelled(tmp_path / "older/images/train", "ab")
    dataset = open_dataset(config(tmp_path, path="/home/someone/project/data", train="images/train"), "train")
    assert images_of(dataset) == expected and "/home/someone/project/data" in reasons(dataset)
    with pytest.raises(FastdetError, match=r"could be any of .*data/images/train.*older/images/train"):
        open_dataset(config(tmp_path, path="/home/someone/pets", train="images/train"), "train")


def test_a_relative_path_may_start_from_the_working_folder_but_not_from_both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected, file = labelled(tmp_path / "pets/images", "a"), config(tmp_path / "configs", path="pets", train="images")
    assert images_of(open_dataset(file)) == expected
    labelled(tmp_path / "configs/pets/images", "a")
    with pytest.raises(FastdetError, match="could be either"):
        open_dataset(file)


def test_a_repair_stays_inside_the_set(tmp_path):
    picture(tmp_path / "images/a.jpg")
    with pytest.raises(FastdetError, match=r"(?s)missing.*--image-folder. Looked for 'a.jpg' below .*set"):
        check_dataset(open_dataset(write(tmp_path / "set/set.json", coco_json())))


@pytest.mark.parametrize("others", [[], ["camA/0001.jpg"], ["0001.jpg"]])
def test_a_namesake_in_another_folder_does_not_stand_in(tmp_path, others):
    for name in ("0001.jpg", "camA/0001.jpg"):
        picture(tmp_path / name)
    (problem,) = summarize(open_dataset(write(tmp_path / "set.json", coco_json([*others, "camB/0001.jpg"])))).problems
    assert problem.endswith("camB/0001.jpg: the image is missing")


def test_another_suffix_stands_in_with_a_note_unless_it_is_listed_itself(tmp_path):
    png = picture(tmp_path / "0002.png")
    dataset = open_dataset(write(tmp_path / "set.json", coco_json(["0002.jpg"])))
    assert images_of(dataset) == [png] and "another suffix" in reasons(dataset)
    assert len(summarize(open_dataset(write(tmp_path / "set.json", coco_json(["0002.jpg", "0002.png"])))).problems) == 1


def test_two_folders_that_fit_are_named_and_the_option_settles_it(tmp_path):
    images = [picture(tmp_path / folder / "a.jpg") for folder in ("photos", "drawn")]
    file = write(tmp_path / "set.json", coco_json())
    with pytest.raises(FastdetError, match=r"--image-folder. Each of these could be it: .*drawn, .*photos"):
        check_dataset(open_dataset(file))
    assert images_of(open_dataset(file, images=images[0].parent)) == images[:1]


def test_a_repair_never_takes_another_splits_images(tmp_path):
    picture(tmp_path / "day/a.jpg")
    for split, folder in (("train", "day"), ("val", "night")):
        write(tmp_path / f"{split}.json", coco_json([f"/old/{folder}/a.jpg"]))
    assert objects_of(open_dataset(tmp_path, "train")) == OBJECTS
    with pytest.raises(FastdetError, match=r"'/old/night/a.jpg' does not exist.*another split's '/old/day/a.jpg'"):
        open_dataset(tmp_path, "val")


def test_an_image_in_both_splits_leaves_the_validation_side(tmp_path):
    names = [f"{number:02}" for number in range(30)]
    train, val = open_training_sets(voc_folder(tmp_path, names, train=names[:20], val=names[19:]))
    assert (len(train), [record.id for record in val.records]) == (20, names[20:])
    assert [(remark.amount, remark.files[0].name) for remark in summarize(val).remarks] == [(1, "19.jpg")]


def test_diors_folders(tmp_path):
    for name, folder in (("1", "trainval"), ("2", "trainval"), ("3", "test")):
        write(tmp_path / f"Annotations/Horizontal Bounding Boxes/{name}.xml", voc_xml())
        write(tmp_path / f"Annotations/Oriented Bounding Boxes/{name}.xml", voc_xml().replace("bndbox", "robndbox"))
        picture(tmp_path / f"JPEGImages-{folder}/{name}.jpg")
    for split, name in (("train", "1"), ("val", "2"), ("test", "3")):
        write(tmp_path / f"ImageSets/Main/{split}.txt", f"# {split}\n{name} # checked")
    assert [check_dataset(open_dataset(tmp_path, split)).boxes for split in ("train", "val", "test", None)] == [
        2,
        2,
        2,
        6,
    ]


def test_images_lie_at_any_depth_and_a_link_back_up_is_not_followed(tmp_path):
    expected = labelled(tmp_path / "images/a/b/c/d/e/f/g/h/i", "x")
    (tmp_path / "images/a/loop").symlink_to(tmp_path)
    assert images_of(open_dataset(tmp_path)) == images_of(open_dataset(config(tmp_path, train="images"))) == expected
    assert data.list_images([tmp_path]) == expected


def test_the_format_can_be_named(tmp_path):
    write(voc_folder(tmp_path) / "labels/a.txt", YOLO.splitlines()[0])
    write(tmp_path / "set.json", coco_json(objects=OBJECTS[1:]))
    sets = open_dataset(tmp_path), data.open_yolo(tmp_path), open_dataset(tmp_path, format="coco")
    assert [(each.format, len(each[0][1]["boxes"])) for each in sets] == [("VOC", 2), ("YOLO", 1), ("COCO", 1)]
    assert all(callable(getattr(data, f"open_{name}")) for name in data.FORMATS)
    for name, message in (("kitti", "a.txt, line 1: expected a class and 14"), ("csv", "unknown format 'csv'")):
        with pytest.raises(FastdetError, match=message):
            open_dataset(tmp_path, format=name)


@pytest.mark.parametrize("format", ["voc", "yolo", "coco"])
def test_every_bad_image_is_named_or_on_request_left_out(tmp_path, format):
    names = [f"{number:02}" for number in range(20)]
    voc_folder(tmp_path, names)
    write(tmp_path / "set.json", coco_json([f"{name}.jpg" for name in names]))
    write(tmp_path / "train.txt", "\n".join(f"JPEGImages/{name}.jpg" for name in names))
    for name in names:
        write(tmp_path / f"labels/{name}.txt", YOLO)
    bad = [tmp_path / f"JPEGImages/{name}.jpg" for name in names[:12]]
    write(bad[0], bad[0].read_bytes()[:-20])
    for image in bad[1:]:
        image.unlink()
    with pytest.raises(FastdetError, match=r"(?s)12 of 20 images.*--skip-bad-images") as error:
        check_dataset(open_dataset(tmp_path, format=format))
    assert all(str(image) in str(error.value) for image in bad)
    dataset = open_dataset(tmp_path, format=format, skip_bad_images=True)
    assert (check_dataset(dataset).images, sorted(dataset.bad_images)) == (8, bad)


FOLDERS = [
    ("images/train", "images/val"),
    ("train/images", "valid/images"),
    ("day/images", "night/images"),
    ("images/camA", "images/camB"),
    ("images", "valid/images"),
    ("day/images/train", "night/images/val"),
]


def random_layout(root, generator):
    """Two splits that reuse names, under paths that are real, stale or absent. Returns the images that each means."""
    kind, home = generator.choice(["folders", "lists", "coco"]), root / generator.choice(["", "", "pets"])
    prefix = generator.choice(["", "", "../", f"{home}/", "/old/pets/", "C:/old/pets/", "project/"])
    meant, entries = {}, {}
    for split, folder in zip(("train", "val"), generator.choice(FOLDERS), strict=True):
        names = generator.sample("abcd", 3)
        present = generator.choice([names, names, names, names[:2], []])
        labelled(home / folder, present)
        meant[split] = {home / folder / f"{name}.jpg" for name in names}
        paths = [f"{prefix}{folder}/{name}.jpg" for name in names]
        entries[split] = f"{split}.txt" if kind == "lists" else prefix + folder
        if kind == "lists":
            write(root / f"{split}.txt", "\n".join(paths))
        if kind == "coco":
            write(root / f"{split}.json", coco_json(paths))
    if generator.random() < 0.3:
        labelled(root.parent / "neighbour" / folder, "abcd")
    if kind != "coco":
        config(root, **entries)
    return meant


def test_in_random_layouts_every_image_read_is_the_one_meant_or_there_is_an_error(tmp_path):
    read = 0
    for seed in (*range(300), 854):
        root = tmp_path / str(seed) / "set"
        for split, meant in random_layout(root, random.Random(seed)).items():
            try:
                images = {image for image in images_of(open_dataset(root, split)) if image.exists()}
            except FastdetError:
                continue
            assert images <= meant, (seed, split)
            read += bool(images)
    assert read > 350  # refusing everything would also hold


def test_a_split_with_a_folder_of_its_own_takes_no_stray_namesake(tmp_path):
    picture(tmp_path / "val2017/z.jpg"), picture(tmp_path / "a.jpg")
    dataset = open_dataset(write(tmp_path / "annotations/instances_val2017.json", coco_json(["a.jpg", "b.jpg"])))
    assert len(summarize(dataset).problems) == 2
