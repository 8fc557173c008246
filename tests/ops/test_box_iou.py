import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, call, clustered_boxes, differentiate, lattice_boxes

NAMES = ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
each_name = pytest.mark.parametrize("name", NAMES)


def kernel(backend, name, *args, **kwargs):
    return differentiate(getattr(ops, name), *args, device=backend.device, **kwargs)


def exact(name, boxes1, boxes2, *args):
    return differentiate(getattr(reference, name), boxes1.double(), boxes2.double(), *args)


def assert_near(actual, expected, tolerance=5e-6):
    """A gradient is a sum of terms of either sign, so its error is measured against the largest."""
    for found, wanted in zip(actual, expected, strict=True):
        largest = float(wanted.abs().max()) if wanted.numel() else 0
        assert_close(found, wanted, rtol=0, atol=tolerance * max(largest, 0.1), check_dtype=False)


@pytest.mark.multiprocessors
@each_name
@pytest.mark.parametrize(
    ("rows", "columns"),
    [(0, 0), (0, 5), (5, 0), (1, 1), (2100, 1), (9000, 3), (129, 17), (33, 256), (130, 513), (2, 9001)],
)
def test_overlaps_and_gradients_match_the_float64_reference(backend, name, rows, columns):
    pair = clustered_boxes(rows + columns).split([rows, columns])
    assert_near(kernel(backend, name, *pair), exact(name, *pair))


@each_name
@pytest.mark.parametrize("unit", [1, 1000])
def test_overlaps_have_torchvisions_bits_and_its_gradients(backend, name, unit):
    boxes1, boxes2 = clustered_boxes(2, 3, 70) / unit
    boxes2[:, :20, 0], boxes2[:, :20, 2] = boxes1[:, :20, 0], boxes1[:, :20, 2]  # PyTorch shares the gradient of a tie
    results, expected = (
        kernel(backend, name, boxes1, boxes2),
        differentiate(getattr(torchvision.ops, name), boxes1, boxes2),
    )
    assert_near(results, expected)
    if name != "complete_box_iou":  # whose arctangents round in their own ways
        assert_same(results[0], expected[0])
        assert_same(getattr(reference, name)(boxes1, boxes2), expected[0])


@each_name
def test_float64_keeps_its_precision(backend, name):
    pair = clustered_boxes(2, 50).double()
    assert_near(kernel(backend, name, *pair), exact(name, *pair), 1e-13)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_diagonal_is_one_minus_the_loss(backend, name):
    pair = clustered_boxes(2, 50)
    assert_close(call(backend, name, *pair).diagonal(), 1 - call(backend, f"{name}_loss", *pair))


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_other_formats_match_torchvision(backend, fmt):
    pair = torchvision.ops.box_convert(clustered_boxes(2, 40), "xyxy", fmt)
    assert_near(kernel(backend, "box_iou", *pair, fmt), differentiate(torchvision.ops.box_iou, *pair, fmt), 2e-5)
    assert_near(kernel(backend, "box_iou", *pair, fmt), exact("box_iou", *pair, fmt), 2e-5)


@pytest.mark.multiprocessors
@pytest.mark.parametrize(("batch1", "batch2"), [((2,), ()), ((), (3,)), ((2, 1), (1, 3)), ((0,), (1,)), ((2, 3), (3,))])
def test_leading_dimensions_broadcast(backend, batch1, batch2):
    pair = clustered_boxes(*batch1, 9), clustered_boxes(*batch2, 5)
    assert_near(kernel(backend, "generalized_box_iou", *pair), exact("generalized_box_iou", *pair))


@pytest.mark.parametrize(
    ("name", "eps"), [*[(name, ()) for name in NAMES], *[(name, (eps,)) for name in NAMES[2:] for eps in (0.0, 30.0)]]
)
def test_flat_identical_point_and_inverted_boxes_are_finite(backend, name, eps):
    results = kernel(backend, name, make.ODD_BOXES, make.ODD_BOXES, *eps)
    assert all(each.isfinite().all() for each in results)
    assert_near(results, exact(name, make.ODD_BOXES, make.ODD_BOXES, *eps))


@each_name
@pytest.mark.parametrize("value", [NAN, INF, -(2.0**60)])
def test_a_bad_box_is_nan_and_changes_no_other(backend, name, value):
    boxes1, boxes2 = clustered_boxes(2, 20, objects=2)
    boxes1[range(4), range(4)] = boxes2[range(4), range(4)] = value
    expected = [torch.full(shape, NAN) for shape in ((20, 20), (20, 4), (20, 4))]
    good = [each[4:].clone().requires_grad_() for each in (boxes1, boxes2)]
    overlaps = getattr(reference, name)(*good)
    expected[0][4:, 4:] = overlaps.detach()
    expected[1][4:], expected[2][4:] = torch.autograd.grad(overlaps, good, make.uneven_like(expected[0])[4:, 4:])
    assert_close(kernel(backend, name, boxes1, boxes2), expected, equal_nan=True)
    assert_close(differentiate(getattr(reference, name), boxes1, boxes2), expected, equal_nan=True)


@each_name
def test_huge_boxes_overlap_as_small_ones(backend, name):
    boxes1, boxes2 = clustered_boxes(2, 20, objects=2)
    overlaps, grad1, grad2 = kernel(backend, name, boxes1 * 2.0**51, boxes2 * 2.0**51)
    assert_near([overlaps, grad1 * 2.0**51, grad2 * 2.0**51], exact(name, boxes1, boxes2))


@pytest.mark.parametrize("wanted", range(2))
def test_each_list_can_get_a_gradient_alone(backend, wanted):
    pair = [clustered_boxes(count).to(backend.device) for count in (30, 20)]
    both = torch.func.grad(lambda *pair: ops.distance_box_iou(*pair).sum(), (0, 1))(*pair)
    pair[wanted].requires_grad_()
    ops.distance_box_iou(*pair).sum().backward()
    assert_same(pair[wanted].grad, both[wanted])


def test_integer_and_autocast_boxes_give_float32(backend):
    boxes1, boxes2 = (lattice_boxes(2, 20) * 100).to(backend.device)
    expected = ops.generalized_box_iou(boxes1, boxes2)
    with torch.autocast(backend.device.type, dtype=torch.bfloat16):
        assert_same(ops.generalized_box_iou(boxes1.half(), boxes2.short()), expected)


@given(
    seed=make.seeds,
    name=st.sampled_from(NAMES),
    sizes=st.tuples(st.integers(1, 3), make.sizes_around(16, 128), make.sizes_around(8, 32, 256)),
    boxes=make.box_makers,
    dtypes=st.tuples(make.dtypes, make.dtypes),
    view=make.views,
)
def test_any_input_gives_the_reference_result(backend, seed, name, sizes, boxes, dtypes, view):
    torch.manual_seed(seed)
    batch, *counts = sizes
    pair = [each.to(dtype) for each, dtype in zip(boxes(batch, sum(counts)).split(counts, 1), dtypes, strict=True)]
    for result, expected in zip(kernel(backend, name, *pair, view=view), exact(name, *pair), strict=True):
        assert_near([result], [expected], max(2e-5, torch.finfo(result.dtype).eps))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fmt": "polar"}, "fmt must be"),
        ({"fmt": "cxcywhr"}, "boxes1 must have shape"),
        ({"boxes1": torch.zeros(4)}, "boxes1 must have shape"),
        ({"boxes2": torch.zeros(3, 5, 4)}, "boxes2 must have shape"),
        ({"boxes2": torch.zeros(5, 1)}, "boxes2 must have shape"),
        ({"boxes2": torch.zeros(5, 5), "fmt": "xywh"}, "boxes2 must have shape"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.box_iou(**{"boxes1": torch.zeros(2, 5, 4), "boxes2": torch.zeros(5, 4)} | change)


def test_launch_counts(emulator):
    overlaps = ops.complete_box_iou(clustered_boxes(2, 600).requires_grad_(), clustered_boxes(2, 9).requires_grad_())
    assert emulator.launches == 1
    overlaps.sum().backward()
    assert (emulator.launches, emulator.reads) == (4, 0)  # the nine boxes' long sums are split
