import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, call, check, clustered_boxes, disjoint_boxes

METHODS = ["linear", "gaussian", "naive"]
HALF_COVERED = torch.tensor([[0.0, 0, 10, 10], [0, 0, 5, 10]]), torch.tensor([0.9, 0.8])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [0, 1, 33, 513, 1100])
def test_soft_nms_matches_the_float64_reference(backend, count, method):
    boxes, scores = clustered_boxes(count), torch.rand(count)
    dets, keep = call(backend, "soft_nms", boxes, scores, min_score=0.02, method=method)
    expected_dets, expected_keep = reference.soft_nms(boxes.double(), scores.double(), min_score=0.02, method=method)
    assert_same(keep, expected_keep)
    assert_close(dets, expected_dets.float())


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("method", METHODS)
def test_soft_nms_matches_mmcv(backend, method, offset):
    mmcv_ops = pytest.importorskip("mmcv.ops")
    arguments = (clustered_boxes(1500, objects=20), torch.rand(1500), 0.4, 0.6, 0.01, method, offset)
    assert_close(call(backend, "soft_nms", *arguments), mmcv_ops.soft_nms(*arguments))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"iou_threshold": 0.5}, 0.4),
        ({"iou_threshold": 0.51}, 0.8),
        ({"method": "gaussian", "iou_threshold": 0.9}, 0.485225),
        ({"offset": 1}, 0.363636),
        ({"method": "naive", "iou_threshold": 0.5, "min_score": 0}, 0.0),
        ({"min_score": 0.4}, 0.4),
        ({"idxs": torch.tensor([0, 1])}, 0.8),
    ],
)
def test_the_second_score_decays_as_defined(backend, options, expected):
    dets, keep = call(backend, "soft_nms", *HALF_COVERED, **options)
    assert keep.tolist() == [0, 1]
    assert_same(dets[:, :4], HALF_COVERED[0])
    assert dets[:, 4].tolist() == pytest.approx([0.9, expected], abs=1e-6)


def test_the_first_pick_must_reach_min_score_too(backend):
    dets, keep = check(backend, "soft_nms", disjoint_boxes(2), torch.tensor([0.02, 0.04]), min_score=0.05)
    assert (dets.shape, keep.shape) == ((0, 5), (0,))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("second", [[50.0, 50, 50, 50], [5.0, 5, 5, 5], [9.0, 9, 0, 0], [-3e38, -3e38, 3e38, 3e38]])
def test_boxes_without_a_usable_area_keep_their_scores(backend, method, second):
    dets, _ = check(backend, "soft_nms", torch.tensor([[5, 5, 5, 5], second]), torch.tensor([0.9, 0.8]), method=method)
    assert_same(dets[:, 4], torch.tensor([0.9, 0.8]))


@pytest.mark.parametrize("method", METHODS)
def test_bad_rows_change_nothing_else(backend, method):
    boxes, scores = clustered_boxes(60), torch.rand(60)
    bad_boxes = torch.cat([boxes, boxes[:2], torch.tensor([[NAN, 0, 300, 300], [-INF, 0, 300, 300]])])
    bad_scores = torch.cat([scores, torch.tensor([NAN, -INF, 2, 2])])
    clean = call(backend, "soft_nms", boxes, scores, method=method)
    assert_same(call(backend, "soft_nms", bad_boxes, bad_scores, method=method), clean)


@pytest.mark.parametrize("max_output", [0, 1, 20, 10**12])
def test_stopping_early_gives_the_first_picks(backend, max_output):
    boxes, scores = clustered_boxes(200), torch.rand(200)
    dets, keep = reference.soft_nms(boxes, scores)
    assert_same(call(backend, "soft_nms", boxes, scores, max_output=max_output), (dets[:max_output], keep[:max_output]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 1])
def test_rounding_decides_as_in_the_reference_at_any_scale(backend, dtype, offset):
    boxes = make.boxes_at_the_edge_of_rounding(400, dtype)
    boxes[:, 2:] -= offset * torch.randint(2, (400, 1))
    check(backend, "soft_nms", boxes, torch.rand(400), iou_threshold=0.5, offset=offset)


SCORES = {
    "random": torch.rand,
    "sorted": lambda count: torch.linspace(1, 0.1, count),
    "equal": torch.ones,
    "in few threads": lambda count: 1 / (1 + torch.arange(count) % 64 + torch.rand(count)),
    "of both signs": torch.randn,
    "zero or negative": lambda count: torch.randint(-2, 1, (count,)) * torch.rand(count),
}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize(("method", "threshold"), [("linear", 0.3), ("linear", 0), ("naive", 0.3)])
def test_many_picks_at_once_give_the_bits_of_one_at_a_time(backend, method, threshold, scores):
    boxes, idxs = clustered_boxes(1200, objects=30), torch.randint(2, (1200,))
    options = {"iou_threshold": threshold, "min_score": -INF, "method": method, "max_output": 150}
    check(backend, "soft_nms", boxes, SCORES[scores](1200), idxs=idxs, **options)


@pytest.mark.parametrize("method", ["linear", "naive"])
def test_decay_may_raise_a_negative_score_past_others(backend, method):
    check(backend, "soft_nms", clustered_boxes(200), torch.randn(200).round(decimals=1), min_score=-1, method=method)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("objects", "sigma", "min_score"), [(40, 0.5, 1e-3), (1, 20, 0), (5, 0.01, -INF)])
def test_gaussian_scores_have_the_bits_of_the_cpu_kernel(emulated, objects, sigma, min_score, dtype):
    boxes, scores = clustered_boxes(600, objects=objects).to(dtype), torch.rand(600, dtype=dtype) - 0.1
    options = {"method": "gaussian", "sigma": sigma, "min_score": min_score}
    expected = ops.soft_nms(boxes, scores, **options)
    with emulated():
        assert_same(ops.soft_nms(boxes, scores, **options), expected)


def test_numpy_arrays_give_numpy_arrays():
    boxes, scores = (values.numpy()[::-1] for values in HALF_COVERED)
    dets, keep = ops.soft_nms(boxes, scores)
    np.testing.assert_allclose(dets[:, 4], [0.9, 0.4])
    assert (dets.dtype, keep.dtype, keep.tolist()) == (np.float32, np.int64, [1, 0])


@given(
    seed=make.seeds,
    count=make.sizes_around(16, 32, 256, 512),
    boxes=make.box_makers,
    dtypes=st.tuples(make.dtypes, make.dtypes),
    view=make.views,
    classes=st.integers(0, 3),
    options=st.fixed_dictionaries(
        {
            "method": st.sampled_from(["linear", "naive"]),
            "iou_threshold": st.sampled_from([0, 0.25, 0.5, 1]),
            "min_score": st.sampled_from([-INF, 0, 0.1]),
            "offset": st.integers(0, 1),
            "max_output": st.sampled_from([None, 5, 100]),
        }
    ),
)
def test_any_input_gives_the_reference_result(backend, seed, count, boxes, dtypes, view, classes, options):
    torch.manual_seed(seed)
    corners = make.spoiled(boxes(count).to(dtypes[0]))
    scores = make.spoiled(torch.randn(count).round(decimals=1).to(dtypes[1]))
    idxs = torch.randint(classes, (count,)) if classes else None
    check(backend, "soft_nms", corners, scores, idxs=idxs, view=view, **options)


def test_a_call_takes_one_launch_and_one_wait(emulator):
    ops.soft_nms(clustered_boxes(2000), torch.rand(2000), max_output=10)
    assert (emulator.launches, emulator.reads) == (1, 1)
