import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, call, check, clustered_boxes, disjoint_boxes

SSD = {"score_threshold": 0.01, "iou_threshold": 0.45, "max_detections": 200, "top_k": 400}
PLAIN = {"score_threshold": 0.0, "iou_threshold": 0.5, "max_detections": 10}


@pytest.mark.multiprocessors
@pytest.mark.parametrize("method", ["hard", "linear", "gaussian", "naive"])
@pytest.mark.parametrize("box_shape", [(2, 300), (2, 300, 3)], ids=["shared", "per-class"])
@pytest.mark.parametrize("agnostic", [False, True])
def test_multiclass_nms_matches_the_float64_reference(backend, agnostic, box_shape, method):
    boxes, scores = clustered_boxes(*box_shape), torch.rand(2, 300, 3)
    options = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_detections": 70, "method": method, "top_k": 150}
    options["class_agnostic"] = agnostic
    expected = reference.multiclass_nms(boxes.double(), scores.double(), **options)
    assert_close(
        call(backend, "multiclass_nms", boxes, scores, **options),
        (expected[0].float(), expected[1].float(), *expected[2:]),
    )


def test_real_ssd_outputs_give_torchvisions_detections(backend, shared_data):
    with np.load(shared_data / "ssd_outputs.npz") as outputs:
        boxes, scores = torch.from_numpy(outputs["boxes"]).float(), torch.from_numpy(outputs["scores"]).float()
    results = call(backend, "multiclass_nms", boxes, scores, **SSD)
    for image, (best_boxes, best_scores, labels, count) in enumerate(zip(*results, strict=True)):
        allowed = torch.zeros_like(scores[image], dtype=torch.bool)
        allowed.scatter_(0, scores[image].argsort(dim=0, descending=True, stable=True)[:400], True)
        rows, classes = (allowed & (scores[image] > 0.01)).nonzero(as_tuple=True)
        candidates = boxes[image, rows], scores[image, rows, classes], classes
        kept = torchvision.ops.batched_nms(*candidates, 0.45)[:200]
        assert_same((best_boxes[:count], best_scores[:count], labels[:count]), [each[kept] for each in candidates])


@pytest.mark.parametrize("method", ["hard", "linear"])
def test_no_candidate_is_too_far_down_to_be_found(backend, method):
    boxes = torch.cat([disjoint_boxes(1).expand(6000, 4), disjoint_boxes(4)[1:]])
    scores = torch.linspace(1, 0.1, len(boxes))[:, None] * torch.tensor([1, 0.5])
    *_, counts = check(backend, "multiclass_nms", boxes[None], scores[None], method=method, **PLAIN)
    assert counts.tolist() == [8]


@pytest.mark.multiprocessors
@pytest.mark.parametrize("method", ["hard", "linear"])
@pytest.mark.parametrize("top_k", [0, 1, 511, 512, 513, 1300])
def test_top_k_cuts_each_class_before_suppression(backend, top_k, method):
    boxes, scores = (
        clustered_boxes(1, 1500, objects=2),
        torch.rand(1, 1500, 2).round(decimals=2) * torch.tensor([1, 0.2]),
    )
    options = {"score_threshold": 0.0, "iou_threshold": 0.2, "max_detections": 60, "min_score": 0.1}
    check(backend, "multiclass_nms", boxes, scores, top_k=top_k, method=method, **options)


@pytest.mark.parametrize("per_class", [False, True])
def test_class_agnostic_is_nms_of_every_candidate(backend, per_class):
    boxes, scores = clustered_boxes(2, 700, 3, objects=30), torch.rand(2, 700, 3)
    boxes = boxes if per_class else boxes[:, :, :1].expand(-1, -1, 3, -1)
    options = {"score_threshold": 0.2, "iou_threshold": 0.5, "max_detections": 2100, "class_agnostic": True}
    for image, (*found, count) in enumerate(
        zip(*call(backend, "multiclass_nms", boxes, scores, **options), strict=True)
    ):
        rows, classes = (scores[image] > 0.2).nonzero(as_tuple=True)
        candidates = boxes[image, rows, classes], scores[image, rows, classes], classes
        kept = torchvision.ops.nms(*candidates[:2], 0.5)
        assert_same([each[:count] for each in found], [each[kept] for each in candidates])


@pytest.mark.parametrize("method", ["hard", "linear"])
@pytest.mark.parametrize("top_k", [0, 1, 513, None])
def test_class_agnostic_top_k_counts_for_each_class(backend, top_k, method):
    scores = torch.rand(2, 700, 3).round(decimals=2) * torch.tensor([1, 0, 0.6])
    options = PLAIN | {"max_detections": 60, "top_k": top_k, "method": method, "class_agnostic": True}
    check(backend, "multiclass_nms", clustered_boxes(2, 700), scores, **options)


def test_class_agnostic_gives_one_row_several_classes_only_by_decay(backend):
    boxes, scores = disjoint_boxes(1)[None], torch.tensor([[[0.8, 0.9]]])
    options = PLAIN | {"max_detections": 2, "class_agnostic": True}
    assert call(backend, "multiclass_nms", boxes, scores, **options)[2].tolist() == [[1, -1]]
    _, decayed, labels, _ = call(backend, "multiclass_nms", boxes, scores, method="gaussian", **options)
    assert labels.tolist() == [[1, 0]] and decayed[0].tolist() == pytest.approx([0.9, 0.8 * np.exp(-2)])


def test_rpn_proposals_from_logits_with_levels_as_classes(backend):
    boxes, logits = clustered_boxes(1, 1100, 2, objects=60, extent=900), torch.randn(1, 1100, 2) - 3
    logits[0, 900:, 1] = -INF
    *_, counts = check(
        backend, "multiclass_nms", boxes, logits, score_threshold=-INF, iou_threshold=0.7, max_detections=1200
    )
    assert counts.tolist() == [1200]


@pytest.mark.multiprocessors
@pytest.mark.parametrize(
    ("shape", "top_k", "limit", "dtype"),
    [
        ((2, 513, 2), None, 130, torch.float64),
        ((1, 1025, 3), 600, 1000, torch.float32),
        ((1, 2200, 1), 2049, 3000, torch.float32),
        ((3, 700, 3), None, 1500, torch.float32),
        ((1, 2500, 1), None, 620, torch.float64),
    ],
    ids=["strips", "strips cut by top_k", "two strips", "too many lists for strips", "too many rows for strips"],
)
def test_long_lists_of_which_much_is_wanted(backend, shape, top_k, limit, dtype):
    boxes = make.spoiled(clustered_boxes(*shape, objects=20).to(dtype), share=0.01)
    scores = make.spoiled(torch.rand(shape, dtype=dtype).round(decimals=2))
    options = {"score_threshold": 0.02, "iou_threshold": 0.6, "max_detections": limit, "top_k": top_k}
    check(backend, "multiclass_nms", boxes, scores, view=make.VIEWS[-1], **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0.5, 1e-7])
def test_rounding_decides_as_in_the_reference_at_any_scale(backend, threshold, dtype):
    boxes, scores = make.boxes_at_the_edge_of_rounding(500, dtype)[None], torch.rand(1, 500, 1)
    check(backend, "multiclass_nms", boxes, scores, score_threshold=0, iou_threshold=threshold, max_detections=500)


@pytest.mark.multiprocessors
def test_a_chain_of_suppressions_alternates(backend):
    left = torch.arange(500) * 6.0
    boxes = torch.stack([left, left * 0, left + 10, left * 0 + 10], dim=1)[None]
    options = {"score_threshold": -INF, "iou_threshold": 0.2, "max_detections": 250}
    assert_same(call(backend, "multiclass_nms", boxes, -left[None, :, None], **options)[0], boxes[:, ::2])


def test_1203_classes(backend):
    boxes, scores = clustered_boxes(1, 30), torch.rand(1, 30, 1203)
    check(backend, "multiclass_nms", boxes, scores, score_threshold=0.985, iou_threshold=0.3, max_detections=300)


def test_ties_go_by_row_then_class_and_the_rest_is_padding(backend):
    boxes, scores, labels, counts = check(
        backend, "multiclass_nms", disjoint_boxes(2)[None], torch.ones(1, 2, 3), **PLAIN
    )
    assert (labels.tolist(), counts.tolist()) == ([[0, 1, 2, 0, 1, 2, -1, -1, -1, -1]], [6])
    assert_same(boxes[0], torch.cat([disjoint_boxes(2).repeat_interleave(3, dim=0), torch.zeros(4, 4)]))
    assert scores.tolist() == [[1] * 6 + [0] * 4]


def test_score_threshold_comes_before_decay_and_min_score_after(backend):
    boxes, scores = (
        torch.tensor([[[0.0, 0, 10, 10], [0, 0, 5, 10], [50, 50, 60, 60]]]),
        torch.tensor([[[0.9], [0.8], [0.6]]]),
    )
    options = {"score_threshold": 0.6, "iou_threshold": 0.5, "max_detections": 3}
    for method, min_score, expected in [("linear", 0.4, 0.4), ("linear", 0.41, 0), ("hard", 0.85, 0.8)]:
        _, kept, _, _ = check(backend, "multiclass_nms", boxes, scores, method=method, min_score=min_score, **options)
        assert kept[0].tolist() == pytest.approx([0.9, expected, 0])


def test_bad_rows_do_not_use_up_top_k(backend):
    boxes, scores = disjoint_boxes(4)[None], torch.tensor([[[0.9], [NAN], [0.7], [0.6]]])
    boxes[0, 0, 2] = INF
    _, kept, _, _ = check(backend, "multiclass_nms", boxes, scores, top_k=2, **PLAIN)
    assert kept[0, :3].tolist() == pytest.approx([0.7, 0.6, 0])


def test_boxes_expanded_over_classes(backend):
    boxes, scores = clustered_boxes(2, 50, 1).to(backend.device), torch.rand(2, 50, 3, device=backend.device)
    expanded = ops.multiclass_nms(boxes.expand(2, 50, 3, 4), scores, **PLAIN)
    assert_same(expanded, reference.multiclass_nms(boxes[:, :, 0], scores, **PLAIN))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
@pytest.mark.parametrize("agnostic", [False, True])
def test_empty_input_gives_padding(backend, agnostic, shape):
    options = PLAIN | {"class_agnostic": agnostic}
    _, _, labels, counts = check(backend, "multiclass_nms", torch.rand(*shape, 4), torch.rand(shape), **options)
    assert labels.tolist() == [[-1] * 10] * shape[0]
    assert counts.tolist() == [0] * shape[0]


@given(
    seed=make.seeds,
    rows=make.sizes_around(32, 512, 1024),
    classes=st.sampled_from([1, 2, 3, 8, 9, 17]),
    per_class=st.booleans(),
    boxes=make.box_makers,
    dtypes=st.tuples(make.dtypes, make.dtypes),
    view=make.views,
    options=st.fixed_dictionaries(
        {
            "method": st.sampled_from(["hard", "linear", "naive"]),
            "score_threshold": st.sampled_from([-INF, 0.1, 1.5]),
            "iou_threshold": st.sampled_from([-1, 0, 0.25, 0.5]),
            "max_detections": st.sampled_from([0, 1, 7, 33]),
            "min_score": st.sampled_from([0, 0.3]),
            "top_k": st.sampled_from([None, 2, 100]),
            "class_agnostic": st.booleans(),
        }
    ),
)
def test_any_input_gives_the_reference_result(backend, seed, rows, classes, per_class, boxes, dtypes, view, options):
    torch.manual_seed(seed)
    shape = (1 + (classes < 4), rows, classes)
    corners = make.spoiled(boxes(*shape[: 2 + per_class]).to(dtypes[0]))
    scores = make.spoiled(torch.randn(shape).round(decimals=1).to(dtypes[1]))
    check(backend, "multiclass_nms", corners, scores, view=view, **options)


@pytest.mark.parametrize("method", ["hard", "linear"])
@pytest.mark.parametrize(("agnostic", "launches"), [(False, 4), (True, 5)])
def test_a_batch_takes_few_launches_and_no_wait(emulator, agnostic, launches, method):
    options = PLAIN | {"method": method, "class_agnostic": agnostic}
    ops.multiclass_nms(clustered_boxes(3, 100), torch.rand(3, 100, 5)[..., 1:], **options)
    assert (emulator.launches, emulator.reads) == (launches, 0)


@pytest.mark.parametrize(("count", "launches"), [(1000, 4), (2000, 5)])
def test_proposals_take_few_launches_and_no_wait(emulator, count, launches):
    ops.multiclass_nms(clustered_boxes(1, count, 2), torch.rand(1, count, 2), **PLAIN | {"max_detections": count})
    assert (emulator.launches, emulator.reads) == (launches, 0)


@pytest.mark.slow
def test_the_largest_ssd_with_1203_classes(backend):
    boxes, scores = (
        clustered_boxes(1, 32_756, objects=100, extent=512),
        torch.randn(1, 32_756, 1204).mul_(2).softmax(-1),
    )
    check(backend, "multiclass_nms", boxes, scores[..., 1:], **SSD)


@pytest.mark.parametrize("method", ["hard", "linear"])
@pytest.mark.parametrize("class_agnostic", [False, True])
def test_indices_name_each_detections_row(backend, method, class_agnostic):
    boxes, scores = clustered_boxes(2, 90), torch.rand(2, 90, 3) * torch.tensor([1, 0.51])[:, None, None]
    options = {"score_threshold": 0.5, "iou_threshold": 0.5, "max_detections": 20, "return_indices": True}
    options |= {"method": method, "class_agnostic": class_agnostic}
    found, _, labels, _, rows = ops.multiclass_nms(boxes.to(backend.device), scores.to(backend.device), **options)
    assert rows.cpu().equal(reference.multiclass_nms(boxes, scores, **options)[4])
    assert (rows == -1).equal(labels == -1) and rows[1, -1] == -1
    assert found[0].cpu()[rows[0].cpu() >= 0].equal(boxes[0, rows[0][rows[0] >= 0].cpu()])
