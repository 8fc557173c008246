import numpy as np
import pytest

from fastdet.data import check_dataset, open_dataset, summarize


@pytest.mark.parametrize("export", ["coco", "coco/instances_default.json", "yolo"])
def test_the_three_formats_of_voc100_agree(shared_data, export):
    voc = open_dataset(shared_data / "voc100")
    other = open_dataset(shared_data / "voc100" / export, "train", classes=voc.class_names)
    records = {record.image: record for record in other.records}
    assert sum(len(record.labels) for record in records.values()) == 273
    for record in voc.records:
        counterpart = records[record.image]
        near = np.abs(record.boxes[:, None] - counterpart.boxes).max(2) < 0.01
        assert (near & (record.labels[:, None] == counterpart.labels)).any(1).all()


def test_bccd_and_its_two_empty_boxes(shared_data):
    assert [len(open_dataset(shared_data / "bccd", split)) for split in ("train", "val", "test")] == [205, 87, 72]
    summary = summarize(open_dataset(shared_data / "bccd"), read_images=False)
    assert summary.boxes == 4886
    assert [file.stem for file in summary.remarks[0].files] == ["BloodImage_00338", "BloodImage_00343"]


def test_coco50_keeps_its_crowds(shared_data):
    summary = check_dataset(open_dataset(shared_data / "coco50", "val"))
    assert (summary.images, summary.boxes, sum(row.crowds for row in summary.classes)) == (50, 382, 5)


def test_bdd100k_without_its_images(shared_data):
    summary = summarize(open_dataset(shared_data / "bdd100k", classes="rtts"))
    assert (summary.images, len(summary.problems)) == (202, 202)
    assert [row.boxes for row in summary.classes] == [310, 2726, 21, 0, 119]
