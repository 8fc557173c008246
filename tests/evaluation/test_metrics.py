import json
import tracemalloc

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from fastdet.data import Dataset, open_dataset
from fastdet.errors import FastdetError
from fastdet.evaluation import evaluate, evaluation_table, overlaps, read_results
from fastdet.evaluation.pairs import Found, Truth
from tests.data.samples import OBJECTS, coco_json, write

CAT, DOG = (box for _, box in OBJECTS)


def found(boxes, labels=None):
    """Detections with falling scores."""
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
        "scores": torch.linspace(0.9, 0.1, len(boxes)),
        "labels": torch.tensor(labels or [0] * len(boxes), dtype=torch.int64),
    }


def headline(evaluation):
    return evaluation.ap, evaluation.ap50, evaluation.voc07_map, evaluation.voc12_map


@pytest.fixture
def make(tmp_path):
    return lambda content: open_dataset(write(tmp_path / "truth.json", content))


def test_pycocotools_answers_on_real_detections(shared_data):
    dataset = open_dataset(shared_data / "map/coco")
    result = evaluate(dataset, read_results(shared_data / "map/coco/detections.json", dataset))
    assert (result.ap, result.ap50, result.ap75) == pytest.approx((0.503647, 0.696973, 0.571667), abs=1e-6)


def test_the_published_voc_example(shared_data, tmp_path, make):
    def rows(folder):
        files = sorted((shared_data / "map/voc" / folder).iterdir())
        lines = [(int(file.stem), line.split()) for file in files for line in file.read_text().splitlines() if line]
        return [{"image_id": image, "category_id": 1, "bbox": row[-4:], "score": row[1]} for image, row in lines]

    images, categories = [{"id": number} for number in range(1, 8)], [{"id": 1, "name": "person"}]
    dataset = make({"images": images, "categories": categories, "annotations": rows("groundtruths")})
    result = evaluate(dataset, read_results(write(tmp_path / "found.json", rows("detections")), dataset), iou=0.3)
    assert (result.voc12_map, result.voc07_map) == pytest.approx((0.245687, 0.268398), abs=1e-6)


@pytest.mark.parametrize(("seed", "step", "pairs"), [(0, 1, 1 << 17), (1, 1, 50), (2, 16, 300), (3, 32, 1 << 17)])
def test_every_coco_figure_equals_pycocotools_with_ties_crowds_and_over_100_detections(
    tmp_path, make, monkeypatch, seed, step, pairs
):
    """On a coarse grid many overlaps are equal, and lie on a threshold."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    torch.manual_seed(seed)
    monkeypatch.setattr(overlaps, "_PAIRS", pairs)
    boxes = (torch.rand(60, 4) * torch.tensor([60, 60, 130, 130]) / step).ceil() * step
    where = [{"image_id": 3 - i % 3, "category_id": 1 + i // 50} for i in range(60)]
    annotations = [
        {"id": i + 1, "bbox": box, "area": box[2] * box[3] * (1 - i / 99), "iscrowd": int(i % 13 == 0)} | where[i]
        for i, box in enumerate(boxes.tolist())
    ]
    images, categories = [{"id": key} for key in (3, 1, 4, 2)], [{"id": key, "name": f"c{key}"} for key in (1, 2, 3)]
    dataset = make({"info": {}, "images": images, "categories": categories, "annotations": annotations})
    jittered = (boxes.repeat(7, 1) + max(4, step / 2) * torch.randn(420, 4).round()).abs().tolist()
    rows = [{"bbox": box, "score": int(torch.randint(9, ())) / 9} | where[i % 60] for i, box in enumerate(jittered)]
    result = evaluate(dataset, read_results(write(tmp_path / "found.json", rows), dataset), by_size=True)
    truth = COCO(tmp_path / "truth.json")
    oracle = COCOeval(truth, truth.loadRes(rows), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    ours = [result.ap, result.ap50, result.ap75, result.ap_small, result.ap_medium, result.ap_large]
    assert ours == pytest.approx(oracle.stats[:6].tolist(), abs=1e-12)


def test_perfect_detections_score_one_with_annotation_ids_from_zero(make):
    content = coco_json()
    content["annotations"] = [row | {"id": number} for number, row in enumerate(content["annotations"])]
    assert headline(evaluate(make(content), [found([CAT, DOG], [0, 1])])) == pytest.approx((1, 1, 1, 1))


def test_no_detections_score_zero(make):
    result = evaluate(make(coco_json()), [found([])], by_size=True)
    assert headline(result) == (0, 0, 0, 0)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["classes"][1]["name"] == "dog"


def test_three_of_ten_objects_reach_four_of_the_eleven_points(make):
    dataset = make(coco_json([f"{number}.jpg" for number in range(10)], OBJECTS[:1]))
    result = evaluate(dataset, [found([CAT])] * 3 + [found([])] * 7)
    assert (result.voc07_map, result.voc12_map) == pytest.approx((4 / 11, 0.3))


def test_voc_overlap_counts_inclusive_pixels_and_may_equal_the_threshold(make):
    dataset, half = make(coco_json(objects=[("cat", [1, 1, 10, 10])])), found([[1, 1, 5, 10]])
    assert headline(evaluate(dataset, [half])) == (0, 0, 1, 1)
    assert evaluate(dataset, [half], iou=0.51).voc12_map == 0


def test_a_second_detection_of_an_object_is_a_false_alarm(make):
    dataset = make(coco_json(objects=[("cat", CAT), ("cat", DOG)]))
    assert evaluate(dataset, [found([CAT, CAT, DOG])]).voc12_map == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize("flag", ["difficult", "iscrowd"])
@pytest.mark.parametrize("boxes", [[CAT], [DOG, CAT]])
def test_flagged_objects_are_neither_misses_nor_false_alarms(make, flag, boxes):
    content = coco_json(objects=[("cat", CAT), ("cat", DOG), ("owl", DOG)])
    for row in content["annotations"][1:]:
        row[flag] = 1
    result = evaluate(make(content), [found(boxes)])
    assert headline(result) == pytest.approx((1, 1, 1, 1))
    assert result.classes[1].ap is None


def test_a_models_classes_are_matched_by_name_and_missing_ones_score_zero(make):
    result = evaluate(make(coco_json()), [found([CAT, DOG], [0, 1])], class_names=["kite", "Dog"])
    assert ([row.voc12_ap for row in result.classes], result.unknown_classes) == ([0, 1], ["cat"])


def test_cocos_figures_can_be_left_out(make):
    assert headline(evaluate(make(coco_json()), [found([CAT])], coco=False)) == (None, None, 0.5, 0.5)


@pytest.mark.parametrize(
    ("detections", "iou", "message"),
    [
        ([], 0.5, "detections for 0 images"),
        ([found([CAT], [2])], 0.5, "label is outside 0 to 1"),
        ([found([[0, 0, 1, float("nan")]])], 0.5, "not finite"),
        ([found([CAT], [0, 0])], 0.5, r"need boxes \[N, 4\]"),
        ([found([CAT])], 50, "IoU threshold"),
    ],
)
def test_bad_arguments_are_explained(make, detections, iou, message):
    with pytest.raises(FastdetError, match=message):
        evaluate(make(coco_json()), detections, iou)


@pytest.mark.parametrize(("objects", "cap"), [(100, 100), (300, 500)])
def test_perfect_detections_of_a_dense_scene_score_one(make, objects, cap):
    boxes = [[x, y, x + 2, y + 2] for x in range(0, 60, 2) for y in range(0, 20, 2)][:objects]
    result = evaluate(make(coco_json(objects=[("cat", box) for box in boxes])), [found(boxes)])
    assert (headline(result), result.to_dict()["max_detections"]) == (pytest.approx((1, 1, 1, 1)), cap)
    assert ("every detection" in evaluation_table(result).caption.plain) == (cap != 100)


def test_a_dense_scene_loses_no_recall_to_a_limit_on_detections(make):
    boxes = [[x, y, x + 2, y + 2] for x in range(0, 60, 2) for y in range(0, 10, 2)]
    false_alarms = [[70, 70, 72, 72]] * 450
    result = evaluate(make(coco_json(objects=[("cat", box) for box in boxes])), [found(false_alarms + boxes)])
    assert (result.ap50, result.max_detections) == (pytest.approx(150 / 600), 600)


def test_a_scene_of_10_000_objects_needs_no_matrix_of_overlaps():
    corners = np.mgrid[:1000:10, :1000:10].reshape(2, -1).T
    boxes = np.hstack([corners, corners + 8])
    dataset = Dataset.from_records([{"image": "a.jpg", "boxes": boxes, "labels": [0] * len(boxes)}], ["a"])
    detections = found(np.vstack([boxes + 5, boxes, boxes + 0.5]).tolist())
    tracemalloc.start()
    try:
        result = evaluate(dataset, [detections], by_size=True)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert headline(result) == pytest.approx((0.5,) * 4)


@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.5])
def test_no_pair_that_reaches_the_threshold_is_missed(threshold):
    generator = np.random.default_rng(0)
    ours, theirs = (
        np.sort(generator.integers(0, 90, (200, 2, 2)), 1).reshape(-1, 4) + np.array([0, 0, 1, 1]) for _ in range(2)
    )
    image, no = np.zeros(200, int), np.zeros(200, bool)
    batches = overlaps.candidate_pairs(Truth(image, theirs, no, no, no, no), Found(image, ours, image), threshold)
    listed = {pair for batch in batches for pair in zip(*batch, strict=True)}
    wanted = {*map(tuple, (box_iou(torch.tensor(ours), torch.tensor(theirs)) >= threshold).nonzero().tolist())}
    assert wanted and wanted <= listed
