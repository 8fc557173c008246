import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, call, check, clustered_boxes, disjoint_boxes

SQUARE = [0.0, 0, 10, 10]


def falling(count):
    return torch.linspace(0.9, 0.1, count)


@pytest.mark.parametrize("count", [0, 1, 16, 17, 64, 65, 256, 257, 1024, 1025])
def test_nms_matches_the_float64_reference(backend, count):
    boxes, scores = clustered_boxes(count), torch.rand(count)
    assert_same(call(backend, "nms", boxes, scores, 0.5), reference.nms(boxes.double(), scores.double(), 0.5))


@pytest.mark.parametrize(
    ("count", "threshold"), [(300, -0.1), (300, 0.0), (300, 1.0), (4097, 0.7), (8300, 0.4), (16_400, 0.1)]
)
def test_nms_matches_torchvision(backend, count, threshold):
    boxes, scores = clustered_boxes(count, objects=40, extent=800), torch.randperm(count).float()
    kept = call(backend, "nms", boxes=boxes, scores=scores, iou_threshold=threshold)
    assert_same(kept, torchvision.ops.nms(boxes, scores, threshold))


@pytest.mark.parametrize("count", [0, 700, 4200])
def test_batched_nms_matches_torchvision(backend, count):
    boxes, scores, idxs = clustered_boxes(count), torch.randperm(count).float(), torch.randint(7, (count,))
    kept = call(backend, "batched_nms", boxes=boxes, scores=scores, idxs=idxs, iou_threshold=0.5)
    assert_same(kept, torchvision.ops.batched_nms(boxes.double(), scores.double(), idxs, 0.5))


@pytest.mark.parametrize(
    ("boxes", "idxs", "expected"),
    [
        ([SQUARE, [-11, -11, -1, -1]], [0, 1], [0, 1]),
        ([[NAN, 0, 5, 5], SQUARE, SQUARE], [0, 1, 1], [1]),
        ([[0, 0, INF, 5], SQUARE, SQUARE], [0, 1, 1], [1]),
        ([[0, 0, 3e38, 3e38], SQUARE, SQUARE, SQUARE], [0, 1, 1, 2], [0, 1, 3]),
        ([[10, 10, 0, 0], SQUARE, [10, 10, 0, 0]], [0, 0, 0], [0, 1, 2]),
    ],
    ids=["negative", "nan", "infinite", "huge", "inverted"],
)
def test_odd_coordinates_leave_other_boxes_alone(backend, boxes, idxs, expected):
    kept = check(backend, "batched_nms", torch.tensor(boxes), falling(len(idxs)), torch.tensor(idxs), 0.5)
    assert kept.tolist() == expected


@pytest.mark.parametrize("dtype", make.FLOATS)
def test_high_classes_keep_their_precision_under_autocast(backend, dtype):
    boxes = torch.tensor([[0, 0, 20, 20], [1, 0, 21, 20], [280, 280, 300, 300]], dtype=dtype)
    with torch.autocast(backend.device.type, dtype=torch.bfloat16):
        assert call(backend, "batched_nms", boxes, falling(3), torch.tensor([79, 79, 0]), 0.5).tolist() == [0, 2]


@pytest.mark.parametrize("count", [1001, 4100])
def test_equal_scores_go_by_index(backend, count):
    scores = torch.zeros(count) * torch.randn(count)  # 0 and -0
    kept = call(backend, "batched_nms", disjoint_boxes(count), scores, torch.randint(5, (count,)), 0.5)
    assert_same(kept, torch.arange(count))


def test_a_nan_score_is_dropped_and_infinite_ones_are_ranked(backend):
    assert check(backend, "nms", torch.tensor([SQUARE, SQUARE]), torch.tensor([NAN, 0.8]), 0.5).tolist() == [1]
    assert check(backend, "nms", disjoint_boxes(4), torch.tensor([-INF, -NAN, INF, 0]), 0.5).tolist() == [2, 3, 0]
    assert check(backend, "nms", disjoint_boxes(2), torch.tensor([NAN, NAN]), 0.5).tolist() == []


@pytest.mark.parametrize("dtype", [*make.FLOATS, torch.int32, torch.uint8])
@pytest.mark.parametrize("width", [1, 3, 7])
def test_an_iou_equal_to_the_threshold_does_not_suppress(backend, dtype, width):
    boxes = torch.tensor([SQUARE, [0, 0, width, 10]]).to(dtype)
    assert check(backend, "nms", boxes, falling(2), width / 10).tolist() == [0, 1]


@pytest.mark.parametrize(
    "scores", [torch.tensor([1, 1 + 1e-12], dtype=torch.float64), torch.tensor([2**40, 2**40 + 1])]
)
def test_scores_keep_their_own_precision(backend, scores):
    assert check(backend, "nms", torch.tensor([SQUARE, SQUARE]), scores, 0.5).tolist() == [1]


@pytest.mark.parametrize(
    "classes",
    [
        torch.tensor([-(2**63), 2**63 - 1, 2**32, 0, -1]),
        torch.tensor([2**53, 2**53 + 1]),
        torch.tensor([-128, 127], dtype=torch.int8),
        torch.tensor([0, 2**64 - 1], dtype=torch.uint64),
        torch.tensor([True, False]),
        torch.tensor([0.0, 0.5, 79.0]),
    ],
)
def test_any_values_serve_as_classes(backend, classes):
    count = 2 * len(classes)
    kept = check(backend, "batched_nms", torch.tensor([SQUARE] * count), falling(count), torch.cat([classes] * 2), 0.5)
    assert kept.tolist() == list(range(len(classes)))


def test_batched_nms_takes_an_empty_list_as_torchvision_does(backend):
    nothing = torch.tensor([])
    assert_same(call(backend, "batched_nms", nothing, nothing, nothing, 0.5), torch.empty(0, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_decides_as_in_the_reference_at_any_scale(backend, dtype):
    check(backend, "nms", make.boxes_at_the_edge_of_rounding(900, dtype), torch.rand(900), 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_rounding_decides_as_in_the_reference_among_boxes_of_one_scale(backend, dtype, threshold):
    pairs = make.boxes_at_the_edge_of_rounding(1200, dtype).view(2, -1, 4)
    for boxes in pairs.split(40, dim=1):  # the second of each pair ranks below all the first
        check(backend, "nms", boxes.flatten(0, 1), falling(80), threshold)


def test_a_chain_of_suppressions_alternates(backend):
    count = 4200  # each box overlaps only its neighbours, so every decision waits on the one before
    left = torch.arange(count) * 6.0
    boxes = torch.stack([left, left * 0, left + 10, left * 0 + 10], dim=1)
    boxes[0, 0] = NAN
    assert_same(call(backend, "nms", boxes, falling(count), 0.2), torch.arange(1, count, 2))


@given(
    seed=make.seeds,
    count=make.sizes_around(16, 32, 64, 256, 1024),
    boxes=make.box_makers,
    dtypes=st.tuples(make.dtypes, make.dtypes),
    view=make.views,
    classes=st.integers(1, 20),
    threshold=st.sampled_from([-1, 0, 0.2, 0.25, 1 / 3, 0.5, 1]),
)
def test_any_input_gives_the_reference_result(backend, seed, count, boxes, dtypes, view, classes, threshold):
    torch.manual_seed(seed)
    corners = make.spoiled(boxes(count).to(dtypes[0]))
    scores = make.spoiled(torch.randn(count).round(decimals=1).to(dtypes[1]))
    if classes < 8:
        check(backend, "nms", corners, scores, threshold, view=view)
    else:
        check(backend, "batched_nms", corners, scores, torch.randint(classes - 6, (count,)), threshold, view=view)


@pytest.mark.parametrize(("count", "launches"), [(1024, 3), (5000, 6)])
def test_a_call_takes_few_launches_and_one_wait(emulator, count, launches):
    ops.nms(clustered_boxes(count), torch.rand(count), 0.3)
    assert (emulator.launches, emulator.reads) == (launches, 1)


def test_a_hundred_thousand_boxes_on_the_cpu():
    order = torch.randperm(100_000)
    boxes = disjoint_boxes(50_000).repeat(2, 1)[order]
    assert_same(ops.nms(boxes, -order.float(), 0.5), order.argsort()[:50_000])


@pytest.mark.parametrize("period", [1, 8])
@pytest.mark.parametrize("classes", [1, 2])
def test_a_long_list_that_stops_thinning_out_on_the_cpu(classes, period):
    boxes = torch.cat([clustered_boxes(6000, objects=3) - 1000, disjoint_boxes(8000).repeat(2, 1)])
    order = torch.randperm(len(boxes))
    boxes, scores, idxs = boxes[order], -order.float(), torch.randint(classes, order.shape)
    scores[::period] -= len(boxes)  # an even sample may meet only the worst scores
    wanted = torchvision.ops.batched_nms(boxes, scores, idxs, 0.4)
    assert_same(ops.batched_nms(boxes, scores, idxs, 0.4), wanted)


@pytest.mark.slow
def test_many_boxes_match_torchvision(backend):
    boxes, scores = clustered_boxes(140_000, objects=100, extent=2000), torch.randperm(140_000).float()
    assert_same(call(backend, "nms", boxes, scores, 0.3), torchvision.ops.nms(boxes, scores, 0.3))
