import pytest

from fastdet.data import DataSource, open_dataset, summarize
from fastdet.errors import FastdetError
from tests.data.samples import OBJECTS, ids_of, objects_of, picture, voc_folder, voc_xml, write

CLEAN = voc_xml()
PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
VARIANTS = {
    "no difficult": CLEAN.replace("<difficult>0</difficult>", ""),
    "difficult in words": CLEAN.replace(">0</difficult>", ">False</difficult>"),
    "tag order": CLEAN.replace("<xmin>10</xmin><ymin>5</ymin>", "<ymin>5</ymin><xmin>10</xmin>"),
    "size 0": voc_xml(size=(0, 0)),
    "no size": CLEAN.replace("size>", "other>"),
    "padding": CLEAN.replace(">cat<", ">\n  cat\u00a0<").replace(">10<", "> 10\n<"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "blank line before the declaration": '\n<?xml version="1.0"?>' + CLEAN,
    "tags in capitals": CLEAN.replace("xmin", "XMin").replace("object", "OBJECT").replace("annotation", "Annotation"),
    "gb2312": ('<?xml version="1.0" encoding="gb2312"?>' + CLEAN.replace("a.jpg", "猫.jpg")).encode("gb2312"),
    "comment": CLEAN.replace(">cat<", "><!-- checked -->cat<"),
    "namespace": CLEAN.replace("<annotation>", '<annotation xmlns="urn:labels">'),
    "number spellings": CLEAN.replace(">10<", ">1.0e1<").replace(">30<", ">+030<").replace(">25<", ">25,0<"),
    "parts": CLEAN.replace("<object>", f"<object>{PART}"),
    "stale filename": CLEAN.replace("a.jpg", "other.jpg"),
}


@pytest.mark.parametrize("xml", VARIANTS.values(), ids=VARIANTS)
def test_xml_as_people_save_it_reads_as_the_clean_file(tmp_path, xml):
    picture(tmp_path / "JPEGImages/other.jpg", (9, 9))
    dataset = open_dataset(voc_folder(tmp_path, xml=xml))
    assert objects_of(dataset) == OBJECTS
    assert (dataset.class_names, dataset.records[0].size) == (["cat", "dog"], (40, 80))
    assert not dataset.records[0].difficult.any()


def test_fractions_difficult_and_empty_files(tmp_path):
    voc_folder(tmp_path, ["a"], CLEAN.replace(">10<", ">12.5<", 1).replace(">0</difficult>", ">1</difficult>", 1))
    dataset = open_dataset(voc_folder(tmp_path, ["b"], voc_xml([])))
    assert objects_of(dataset)[0] == ("cat", [12.5, 5, 30, 25])
    assert dataset[0][1]["difficult"].tolist() == [True, False]
    assert dataset[1][1]["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (CLEAN[:-30], "not well-formed"),
        (CLEAN.replace("<xmax>70</xmax>", ""), "object 2: <bndbox><xmax> is missing"),
        (CLEAN.replace(">70<", ">nan<"), "'nan' is not a usable number"),
        (CLEAN.replace(">70<", ">1,070<"), "'1,070' is ambiguous"),
        (CLEAN.replace(">cat<", "> <"), "class name is empty"),
        (CLEAN.replace("cat", "caté").encode("latin-1"), "not UTF-8"),
        ('<!DOCTYPE a [<!ENTITY x "xx"><!ENTITY y "&x;&x;">]><annotation>&y;</annotation>', "XML entities"),
        ("<notes><item><bndbox/></item></notes>", "not a PASCAL VOC annotation"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, xml, cause):
    with pytest.raises(FastdetError, match=rf"a\.xml.*{cause}"):
        open_dataset(voc_folder(tmp_path, xml=xml))


def test_images_are_found_by_stem_and_strays_are_ignored(tmp_path):
    root = tmp_path / "雾 set"
    for name, suffix in (("a", ".png"), ("b.v2", ".JPG"), ("é c", ".jpeg")):
        write(root / f"annotations/{name}.XML", CLEAN)
        picture(root / f"JPEGImages/{name}{suffix}")
    for stray in ("JPEGImages/Thumbs.db", "JPEGImages/._a.jpg", "annotations/._a.xml", "annotations/notes.txt"):
        write(root / stray, b"\0\5")
    dataset = open_dataset(tmp_path, "train")
    assert ids_of(dataset) == ["a", "b.v2", "é c"]
    assert all(objects_of(dataset, index) == OBJECTS for index in range(3))
    assert not dataset.notes


def test_two_images_with_one_stem_are_settled_by_the_filename_or_refused(tmp_path):
    voc_folder(tmp_path, ["a", "b"])
    picture(tmp_path / "JPEGImages/a.png")
    assert open_dataset(tmp_path).records[0].image.name == "a.jpg"
    picture(tmp_path / "JPEGImages/b.png")
    with pytest.raises(FastdetError, match=r"both b\.jpg and b\.png"):
        open_dataset(tmp_path)


def test_boxes_that_cannot_be_learnt_are_left_out_counted_and_named(tmp_path):
    bad = [("cat", [5, 5, 5, 5]), ("cat", [30, 5, 10, 25]), ("cat", [90, 5, 99, 25]), ("dog", [60, -3, 85, 20])]
    dataset = open_dataset(voc_folder(tmp_path, xml=voc_xml(OBJECTS + bad)))
    assert objects_of(dataset) == [*OBJECTS, ("dog", [60, 0, 80, 20])]
    remarks = summarize(dataset).remarks
    assert [(remark.amount, remark.files[0].name) for remark in remarks] == [(2, "a.xml"), (1, "a.xml")]


def test_a_class_has_one_label_in_every_split_and_spelling(tmp_path):
    voc_folder(tmp_path, ["a", "c"], train=["a", "c"], val=["b"])
    voc_folder(tmp_path, ["b"], voc_xml([("Dog", [1, 1, 9, 9])]))
    val = open_dataset(tmp_path, "val")
    assert (val.class_names, val.records[0].labels.tolist()) == (["cat", "dog"], [1])
    assert "'Dog' read as 'dog'" in val.notes[0].reason


def test_single_letters_keep_their_case(tmp_path):
    voc_folder(tmp_path, xml=voc_xml([("a", [1, 1, 9, 9]), ("A", [1, 1, 9, 9])]))
    assert open_dataset(tmp_path).class_names == ["A", "a"]


def test_split_lists_as_people_write_them(tmp_path):
    voc_folder(tmp_path, ["a", "b 1", "c"], val=["a", "gone"], cat_val=["a  1", "c -1"])
    write(tmp_path / "ImageSets/Main/Train.TXT", "\ufeffa \r\n\r\nb 1.jpg\r\nC:\\set\\JPEGImages\\C.jpg\r\na")
    assert ids_of(open_dataset(tmp_path, "train")) == ["a", "b 1", "c"]
    assert DataSource(tmp_path).splits == ["Train", "val"]
    with pytest.raises(FastdetError, match=r"val\.txt, line 2: 'gone' has no XML file"):
        open_dataset(tmp_path, "val")


def test_several_years_together(tmp_path):
    voc_folder(tmp_path / "VOCdevkit/VOC2007", ["000005", "000001"], trainval=["000005"], test=["000001"])
    voc_folder(tmp_path / "VOCdevkit/VOC2012", ["2008_000008"], trainval=["2008_000008"])
    assert ids_of(open_dataset(tmp_path, "trainval")) == ["000005", "2008_000008"]
    assert ids_of(open_dataset(tmp_path / "VOCdevkit", "2012_trainval+VOC2007/test")) == ["2008_000008", "000001"]
    assert ids_of(open_dataset(tmp_path, "test")) == ["000001"]


@pytest.mark.parametrize(
    ("xml", "image"),
    [
        ("{}/a.xml", "{}/a.jpg"),
        ("{}/annotations/a.xml", "{}/images/a.jpg"),
        ("annotations/{}/a.xml", "images/{}/a.jpg"),
    ],
)
def test_exports_with_a_folder_for_each_split(tmp_path, xml, image):
    for split, size in (("train", (80, 40)), ("valid", (90, 50))):
        write(tmp_path / xml.format(split), voc_xml(size=size))
        picture(tmp_path / image.format(split), size)
    assert open_dataset(tmp_path, "val")[0][0].shape == (3, 50, 90)
    assert open_dataset(tmp_path, "train")[0][0].shape == (3, 40, 80)
    assert len(set(ids_of(open_dataset(tmp_path)))) == 2


def test_one_file_needs_no_split(tmp_path):
    dataset = open_dataset(voc_folder(tmp_path, ["a", "b"]) / "Annotations/b.xml")
    assert (ids_of(dataset), objects_of(dataset), dataset.notes) == (["b"], OBJECTS, [])


def test_a_listed_id_in_a_folder_never_means_its_namesake(tmp_path):
    with pytest.raises(FastdetError, match="'camB/a' has no XML file"):
        open_dataset(voc_folder(tmp_path, val=["camB/a"]), "val")
