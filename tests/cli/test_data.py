import json

import pytest
from PIL import Image

from tests.data.samples import OBJECTS, voc_folder, voc_xml


def test_the_summary_counts_each_split_and_names_what_was_left_out(cli, tmp_path):
    objects = [*OBJECTS, ("[red]猫[/x]", [1, 1, 9, 9]), ("cat", [5, 5, 5, 5])]
    result = cli("data", voc_folder(tmp_path, "abc", voc_xml(objects), train="ab", val="c", trainval="abc"))
    assert result.code == 0
    assert "train: 2 images (0 without objects), 6 boxes" in result.out and "val: 1 images" in result.out
    assert ["[red]猫[/x]", "0", "2", "2", "0", "0"] in [line.split() for line in result.out.splitlines()]
    assert f"zero size or inverted (1)\n  {tmp_path / 'Annotations/c.xml'}" in result.out


def test_json_with_the_shared_options(cli, tmp_path):
    options = ["--rename", "cat=a,b", "--classes", "a,b", "--classes", "dog", "--subset", 4, "--val-fraction", 0.25]
    summaries = json.loads(cli("data", voc_folder(tmp_path, "abcde"), "--json", *options).out)
    assert {split: summary["images"] for split, summary in summaries.items()} == {"train": 3, "val": 1}
    assert [row["name"] for row in summaries["val"]["classes"]] == ["a,b", "dog"]


def test_a_missing_image_fails_after_the_summary_unless_images_are_not_checked(cli, tmp_path):
    (voc_folder(tmp_path, "ab") / "JPEGImages/b.jpg").unlink()
    result = cli("data", tmp_path)
    assert (result.code, "4 boxes" in result.out, "b.jpg: the image is missing" in result.err) == (1, True, True)
    assert cli("data", tmp_path, "--no-check-images").code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--split", "tset"], "no split 'tset'; it has: test"), (["--rename", "cat"], "takes OLD=NEW, not 'cat'")],
)
def test_a_mistake_gets_one_message(cli, tmp_path, options, message):
    result = cli("data", voc_folder(tmp_path, test="a"), *options)
    assert result.code == 1 and message in result.err


def test_the_commands_take_images_above_pillows_limit(cli, tmp_path, monkeypatch):
    folder = voc_folder(tmp_path, "a", voc_xml(OBJECTS))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert cli("fog", next(folder.rglob("*.jpg")), "--out", tmp_path / "fogged").code == 0
    assert Image.MAX_IMAGE_PIXELS == 10
