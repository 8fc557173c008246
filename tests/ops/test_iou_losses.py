import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, clustered_boxes, differentiate

REDUCTIONS = ["none", "mean", "sum"]


@pytest.fixture(params=["generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"])
def name(request):
    return request.param


def kernel(backend, name, *args, **kwargs):
    return differentiate(getattr(ops, name), *args, device=backend.device, **kwargs)


def exact(name, boxes1, boxes2, *args, **kwargs):
    pair = (torch.as_tensor(boxes).double() for boxes in (boxes1, boxes2))
    return differentiate(getattr(reference, name), *pair, *args, **kwargs)


def assert_near(actual, expected, tolerance=2e-5):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance / 50, check_dtype=False)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("count", [0, 1, 7, 9, 255, 256, 257, 5000])
def test_loss_and_gradients_match_the_float64_reference(backend, name, count, reduction):
    boxes1, boxes2 = clustered_boxes(2, count, objects=2)
    weight = torch.rand(count) * (torch.rand(count) > 0.2) if count % 2 else None
    assert_near(
        kernel(backend, name, boxes1, boxes2, reduction, weight=weight),
        exact(name, boxes1, boxes2, reduction, weight=weight),
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_loss_and_gradients_match_torchvision(backend, name, reduction):
    boxes1, boxes2 = clustered_boxes(2, 500, objects=2)
    boxes2[:100, 0] = boxes1[:100, 0]  # PyTorch shares the gradient of a tie
    boxes2[:100, 2] = boxes1[:100, 2] + 5
    expected = differentiate(getattr(torchvision.ops, name), boxes1, boxes2, reduction)
    assert_near(kernel(backend, name, boxes1, boxes2, reduction), expected)


def test_float64_keeps_its_precision(backend, name):
    boxes1, boxes2 = clustered_boxes(2, 100, objects=2).double()
    assert_near(kernel(backend, name, boxes1, boxes2), exact(name, boxes1, boxes2), 1e-12)


@pytest.mark.parametrize("eps", [1e-7, 0.0, 30.0])
def test_flat_identical_point_and_inverted_boxes_are_finite(backend, name, eps):
    odd = make.ODD_BOXES
    boxes1, boxes2 = odd.repeat_interleave(len(odd), dim=0), odd.repeat(len(odd), 1)
    results = kernel(backend, name, boxes1, boxes2, eps=eps)
    assert all(each.isfinite().all() for each in results)
    assert_near(results, exact(name, boxes1, boxes2, eps=eps))


@pytest.mark.parametrize("size", [1 / 1024, 0.3, 777.7, 1e25])
def test_a_box_against_itself_costs_nothing(backend, name, size):
    loss, *grads = kernel(backend, name, [0, 0, size, size], [0, 0, size, size])
    assert_same(loss, torch.tensor(0.0))
    assert all(grad.abs().max() * size < 1e-6 for grad in grads)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 2.0**40), (torch.float32, 2.0**118), (torch.float64, 2.0**1010)]
)
def test_huge_boxes_give_the_loss_of_small_ones(backend, name, dtype, scale):
    boxes1, boxes2 = clustered_boxes(2, 40, objects=2).to(dtype)
    loss, grad1, grad2 = kernel(backend, name, boxes1 * scale, boxes2 * scale)
    assert_near([loss, grad1 * scale, grad2 * scale], exact(name, boxes1, boxes2))
    assert_near(getattr(reference, name)(boxes1 * scale, boxes2 * scale), loss)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("padding", [0.0, NAN, INF, -3e38])
def test_weight_zero_gives_exactly_zero(backend, name, padding, reduction):
    boxes1, boxes2 = clustered_boxes(2, 20, objects=1)
    weight = torch.arange(20) % 2 == 0
    clean = kernel(backend, name, boxes1, boxes2, reduction, weight=weight)
    boxes2[~weight] = padding
    assert_same(kernel(backend, name, boxes1, boxes2, reduction, weight=weight), clean)
    assert not clean[1][~weight].any()
    assert not clean[2][~weight].any()


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("column", range(4))
def test_a_bad_value_in_a_weighted_row_is_nan_there_alone(backend, name, column, value):
    boxes1, boxes2 = clustered_boxes(2, 12, objects=1)
    expected = kernel(backend, name, boxes1, boxes2)
    boxes1[3, column] = boxes2[7, column] = value
    for each in expected:
        each[[3, 7]] = NAN
    assert_same(kernel(backend, name, boxes1, boxes2), expected)
    assert getattr(reference, name)(boxes1, boxes2).isnan().nonzero().flatten().tolist() == [3, 7]


@pytest.mark.parametrize(("shape1", "shape2"), [((), ()), ((2, 5), (2, 5)), ((5,), ()), ((1,), (3, 5))])
def test_leading_dimensions_broadcast(backend, name, shape1, shape2):
    boxes1, boxes2 = clustered_boxes(*shape1), clustered_boxes(*shape2)
    assert_near(
        kernel(backend, name, boxes1, boxes2, weight=torch.tensor(2.0)),
        exact(name, boxes1, boxes2, weight=torch.tensor(2.0)),
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("wanted", range(3))
def test_each_argument_can_get_a_gradient_alone(backend, name, wanted, reduction):
    def gradient(function, device):
        arguments = [each.to(device, copy=True) for each in (*boxes, weight)]
        arguments[wanted].requires_grad_()
        function(*arguments[:2], reduction, weight=arguments[2]).sum().backward()
        return arguments[wanted].grad.cpu()

    boxes, weight = clustered_boxes(2, 30, objects=1), torch.arange(30.0) % 3
    assert_near(gradient(getattr(ops, name), backend.device), gradient(getattr(reference, name), "cpu"))


def test_integer_and_autocast_boxes_give_float32(backend, name):
    boxes1, boxes2 = (clustered_boxes(2, 20, objects=1) + 1000).round().to(backend.device)
    expected = getattr(ops, name)(boxes1, boxes2)
    with torch.autocast(backend.device.type, dtype=torch.bfloat16):
        assert_same(getattr(ops, name)(boxes1.half(), boxes2.int()), expected)


def test_a_second_derivative_is_refused(name):
    boxes = clustered_boxes(3).requires_grad_()
    (grad,) = torch.autograd.grad(getattr(ops, name)(boxes, clustered_boxes(3), "sum"), boxes, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@given(
    seed=make.seeds,
    count=make.sizes_around(8, 16, 256, 512, 4096),
    boxes=make.box_makers,
    dtypes=st.tuples(make.dtypes, make.dtypes),
    view=make.views,
    reduction=st.sampled_from(REDUCTIONS),
)
def test_any_input_gives_the_reference_result(backend, name, seed, count, boxes, dtypes, view, reduction):
    torch.manual_seed(seed)
    weight = torch.rand(count) * (torch.rand(count) > 0.3)
    pair = [each.to(dtype) for each, dtype in zip(boxes(2, count), dtypes, strict=True)]
    pair = [torch.where(weight[:, None] == 0, make.spoiled(each, 0.5), each) for each in pair]
    results = kernel(backend, name, *pair, reduction, weight=weight, view=view)
    for result, expected in zip(results, exact(name, *pair, reduction, weight=weight), strict=True):
        assert_near(result, expected, max(1e-4, torch.finfo(result.dtype).eps))


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=8, max_size=8))
def test_any_finite_boxes_give_finite_results(backend, name, values):
    boxes1, boxes2 = torch.tensor(values).view(2, 2, 2).sort(dim=1).values.flatten(1)
    loss, *grads = kernel(backend, name, boxes1, boxes2)
    assert 0 <= loss <= 3
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(("reduction", "forward_launches"), [("none", 1), ("mean", 2), ("sum", 2)])
def test_launch_counts(emulator, name, reduction, forward_launches):
    loss = getattr(ops, name)(clustered_boxes(600).requires_grad_(), clustered_boxes(600).requires_grad_(), reduction)
    assert emulator.launches == forward_launches
    loss.sum().backward()
    assert (emulator.launches, emulator.reads) == (forward_launches + 1, 0)
