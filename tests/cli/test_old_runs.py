"""The folders that earlier releases left still load, evaluate and resume, and are never scored on what they learnt."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

import fastdet
from fastdet.data import DataOptions, Dataset, images, open_dataset
from fastdet.inference import batching
from fastdet.models.checkpoint import read_header, saved_step
from fastdet.pixels import to_image
from fastdet.training.folder import RUN_FORMAT
from tests.cli.test_true_scores import NAMES, listed, noisy
from tests.data.samples import HEIGHT, OBJECTS, WIDTH, coco_json, voc_xml, write
from tests.training import toy

pytestmark = pytest.mark.usefixtures("toy_model")

FIRST, SECOND = "ec0f335", "0c48ed6"


def as_released(run, release):
    """Takes from a run's folder what that release did not write."""
    record = json.loads((run / "run.json").read_text()) | {"format": 2}
    record["config"]["pixel_range"], record["origin"]["version"], newer = "used", 2, {"checksum"}
    if release == FIRST:
        newer |= {"pixel_range", "nms_sigma", "nms_min_score", "class_agnostic", "tile", "tile_overlap", "format"}
        newer |= {"skip_bad_images", "version", "trained_on", "validated_on", "trained_size"}
        (run / "images.json").unlink()
        (run / ".saved").unlink()

    def older(entries):
        return {
            key: older(value) if isinstance(value, dict) else value
            for key, value in entries.items()
            if key not in newer
        }

    write(run / "run.json", older(record))
    for file in run.glob("*.safetensors"):
        header = older(read_header(file) | {"config": record["config"]}) | {"format": 1}
        write(file, safetensors.torch.save(safetensors.torch.load_file(file), {"fastdet": json.dumps(header)}))


def begin(run, data, release, boxes=None, **options):
    """Stops after step 4 of 6, on a tenth held out without regard to clips, and on the `boxes` that it read."""

    def interrupt():
        raise KeyboardInterrupt

    dataset = open_dataset(data, **options)
    records = [replace(record, clip="") for record in dataset.records]
    if boxes:
        records = [replace(record.keep(np.zeros(len(record.labels), bool)), **columns(boxes)) for record in records]
    sets, origin = replace(dataset, records=records).split(0.1), {"data": str(data), **asdict(DataOptions(**options))}
    with pytest.raises(KeyboardInterrupt):
        toy.train(run, sets, origin=origin, reporter=toy.At(4, interrupt))
    as_released(run, release)
    return [record.image.name for record in sets[1].records]


def columns(boxes):
    no = np.zeros(len(boxes), bool)
    return {
        "boxes": np.array(boxes, float),
        "labels": no.astype(np.int64),
        "difficult": no,
        "iscrowd": no,
        "area": no + 1.0,
    }


def bdd100k(data):
    """Today its boxes gain a pixel, a repeated one counts once, and videos are held out whole."""
    label = {"category": "pedestrian", "box2d": {"x1": 10.1, "y1": 5, "x2": 31.3, "y2": 25}}
    frames = [{"name": f"{name}.jpg", "videoName": name[0], "labels": [label, label]} for name in NAMES[:20]]
    return write(data / "frames.json", frames), [[10.1, 5, 31.3, 25]] * 2


def rotated_coco(data):
    content = coco_json([f"{name}.jpg" for name in NAMES[:20]], [("cat", [10, 5, 40, 25])])
    content["annotations"] = [row | {"attributes": {"rotation": 30}} for row in content["annotations"]]
    return write(data / "instances.json", content), [[10, 5, 40, 25]]


def repeating_voc(data):
    for file in data.glob("Annotations/*"):
        write(file, voc_xml(OBJECTS[:1] * 2))
    return data, [OBJECTS[0][1]] * 2


def cvat_videos(data):
    """Today a mask gives its pixels' box, and videos are held out whole."""
    tasks = "".join(f"<task><id>{key}</id><mode>interpolation</mode></task>" for key in "01")
    mask = '<mask label="cat" left="10" top="5" width="20" height="30" rle="0, 400, 200"/>'
    images = "".join(f'<image name="{name}.jpg" task_id="{name[0]}">{mask}</image>' for name in NAMES[:20])
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    return write(data / "annotations.xml", f"<annotations>{meta}{images}</annotations>"), [[10, 5, 30, 35]]


def plain_voc(data):
    return data, None


@pytest.mark.parametrize(
    ("release", "layout"),
    [
        *((FIRST, layout) for layout in (plain_voc, bdd100k, rotated_coco, repeating_voc)),
        (SECOND, plain_voc),
        (SECOND, cvat_videos),
    ],
)
def test_an_old_run_loads_is_scored_on_its_held_out_images_and_resumes(cli, score, tmp_path, release, layout):
    (data, boxes), run = layout(noisy(tmp_path / "set")), tmp_path / "run"
    held_out = begin(run, data, release, boxes)
    data = (tmp_path / "set").rename(tmp_path / "moved") / data.relative_to(tmp_path / "set")
    assert fastdet.load(run).config.pixel_range == {FIRST: "full", SECOND: "used"}[release]
    for _ in range(2):
        assert [Path(name).name for name in score(run, data)["files"]] == held_out
        result = cli("train", toy.NAME, "--data", data, "--out", run, "--resume")
        assert (result.code, saved_step(run / "last.safetensors")) == (0, 6), result.err
        assert [Path(name).name for name in listed(run, "validation")] == held_out
        assert json.loads((run / "run.json").read_text())["format"] == RUN_FORMAT


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_an_old_run_does_not_resume_on_other_annotations(cli, tmp_path, release):
    begin(run := tmp_path / "run", data := noisy(tmp_path / "set"), release)
    before = (run / "run.json").read_bytes()
    write(data / "Annotations/03.xml", voc_xml(OBJECTS[::-1]))
    result = cli("train", toy.NAME, "--data", data, "--out", run, "--resume")
    assert result.code == 1 and "the data differs" in result.err and (run / "run.json").read_bytes() == before


def test_an_old_run_on_a_subset_keeps_its_images_and_classes_where_today_others_are_drawn(cli, tmp_path):
    data, _ = cvat_videos(noisy(tmp_path / "set", NAMES))
    today = data.read_text().replace("</annotations>", '<image name="21.jpg" task_id="1"/></annotations>')
    write(
        data,
        data.read_text().replace(
            "</meta>", "<labels><label><name>night</name></label><label><name>cat</name></label></labels></meta>"
        ),
    )
    held_out = begin(run := tmp_path / "run", data, SECOND, subset=10)
    write(data, today)  # as if an unlisted frame now counted, and a tag were no class
    for _ in range(2):
        result = cli("train", toy.NAME, "--data", data, "--subset", 10, "--out", run, "--resume")
        assert result.code == 0, result.err
    assert [Path(name).name for name in listed(run, "validation")] == held_out
    assert fastdet.load(run).class_names == ["night", "cat"]


def test_when_its_data_has_changed_all_of_a_first_runs_training_split_counts_as_trained_on(train, score, tmp_path):
    data = noisy(tmp_path / "set", NAMES, trainval=NAMES[:18], test=NAMES[20:])
    as_released(run := train(data, "--split", "trainval"), FIRST)
    write(data / "ImageSets/Main/trainval.txt", "\n".join(NAMES[2:20] + NAMES[:2]))
    assert score(run, data, "--split", "all")["trained_on"] == 20


def test_a_run_trains_and_validates_on_one_range(tmp_path, monkeypatch):
    seen, values = set(), np.linspace(0, 1000, HEIGHT * WIDTH).astype(np.uint16).reshape(HEIGHT, WIDTH)
    Image.fromarray(values).save(tmp_path / "a.png")
    dataset = Dataset.from_records([{"image": tmp_path / "a.png", "boxes": [OBJECTS[0][1]], "labels": [0]}], ["cat"])
    monkeypatch.setattr(images, "to_image", lambda values, chosen: seen.add(chosen) or to_image(values, chosen))
    model = toy.train(tmp_path / "run", (dataset, dataset), overrides={"steps": 2})
    assert seen == {model.config.pixel_range} and model.config.pixel_range == pytest.approx((0, 1000), abs=10)


def test_a_model_sees_16_bit_images_as_it_was_trained_on_them(cli, train, tmp_path, monkeypatch):
    data, brightest = noisy(tmp_path / "set", NAMES[:3]), []
    for name in NAMES[:3]:
        (data / f"JPEGImages/{name}.jpg").unlink()
        values = np.linspace(int(name), 4095, HEIGHT * WIDTH).astype(np.uint16).reshape(HEIGHT, WIDTH)
        Image.fromarray(values).save(data / f"JPEGImages/{name}.png")
    run, chunks = train(data), batching._chunks
    assert fastdet.load(run).config.pixel_range == pytest.approx((0, 4095), abs=30)
    for file in data.glob("JPEGImages/*"):
        Image.fromarray(values // 4).save(file)
    monkeypatch.setattr(batching, "_chunks", lambda images: chunks(brightest.append(int(i.max())) or i for i in images))
    for release, expected, options in (
        (None, 63, ()),
        (None, 102, ("--set", "pixel_range=0,2550")),
        (SECOND, 255, ()),
        (FIRST, 4, ()),
    ):
        if release:
            as_released(run := shutil.copytree(tmp_path / "run", tmp_path / release), release)
        assert cli("detect", run, data, "--out", tmp_path / "out", *options).code == 0
        assert cli("eval", run, "--data", data, "--split", "all", *options).code == 0
        assert set(brightest) == {expected}
        brightest.clear()
