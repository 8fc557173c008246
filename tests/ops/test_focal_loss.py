import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same

REDUCTIONS = ["none", "mean", "sum"]


def differentiate(function, inputs, targets, *args, weight=None, device="cpu", view=torch.clone, **kwargs):
    """The loss and the gradient of every float tensor, on the CPU. Each logit's loss gets a different gradient."""
    tensors = [view(each.to(device)) for each in (inputs, targets, weight) if each is not None]
    leaves = [each.requires_grad_() for each in tensors if each.is_floating_point()]
    if weight is not None:
        kwargs["weight"] = tensors[2]
    loss = function(*tensors[:2], *args, **kwargs)
    return [each.detach().cpu() for each in (loss, *torch.autograd.grad(loss, leaves, make.uneven_like(loss)))]


def kernel(backend, *args, **kwargs):
    return differentiate(ops.sigmoid_focal_loss, *args, device=backend.device, **kwargs)


def exact(inputs, *args, **kwargs):
    return differentiate(reference.sigmoid_focal_loss, inputs.double(), *args, **kwargs)


def assert_near(actual, expected, tolerance=1e-5):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance / 5, check_dtype=False)


def labelled(*shape):
    return 4 * torch.randn(shape), torch.randint(shape[-1] + 1, shape[:-1])


@pytest.mark.multiprocessors
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 1), (1025, 1), (343, 3), (2, 32, 80), (45, 91), (3, 1203), (7,)])
def test_labels_match_the_float64_reference(backend, shape, reduction):
    arguments, weight = (*labelled(*shape), 0.25, 2, reduction), torch.rand(shape[:-1])
    assert_near(kernel(backend, *arguments, weight=weight), exact(*arguments, weight=weight))


@pytest.mark.parametrize("classes", [7, 80])
def test_more_logits_than_a_grid_has_threads(emulator, classes):
    arguments = (*labelled(300_000 // classes + 1, classes), 0.25, 2, "sum")
    assert_near(differentiate(ops.sigmoid_focal_loss, *arguments), exact(*arguments))


@pytest.mark.parametrize("alpha", [-1, 0, 0.25, 1])
@pytest.mark.parametrize("gamma", [0.5, 1, 2, 5])
def test_hard_and_soft_targets_match_torchvision(backend, alpha, gamma):
    inputs, targets = 3 * torch.randn(50, 7), (2 * torch.randn(50, 7)).clamp(0, 1)
    expected = differentiate(torchvision.ops.sigmoid_focal_loss, inputs.double(), targets.double(), alpha, gamma)
    assert_near(kernel(backend, inputs, targets, alpha, gamma), expected)
    assert_near(kernel(backend, inputs.double(), targets.double(), alpha, gamma), expected, 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_labels_are_their_one_hot_targets(backend, dtype):
    inputs, labels = labelled(40, 6)
    assert_same(
        kernel(backend, inputs, F.one_hot(labels, 7)[:, :6].to(dtype))[:2], kernel(backend, inputs, labels.int())
    )


def test_gamma_zero_is_the_cross_entropy(backend):
    inputs, labels = (each.to(backend.device) for each in labelled(40, 6))
    targets = F.one_hot(labels, 7)[:, :6].float()
    expected = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    assert_same(ops.sigmoid_focal_loss(inputs, targets, -1, 0), expected)
    assert_near(ops.sigmoid_focal_loss(inputs, labels, -1, 0), expected)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("size", [100.0, 1e4, 2.0**120])
def test_saturated_logits_are_exact(backend, size, gamma):
    loss, grad = kernel(backend, torch.tensor([[size, -size]] * 2), torch.tensor([0, 1]), 0.25, gamma)
    assert_close(loss, torch.tensor([[0, 0], [0.75 * size, 0.25 * size]]), rtol=0, atol=1e-38)
    assert_close(grad, torch.tensor([[0, 0], [0.75, -0.25 * 1.25]]), rtol=0, atol=1e-38)


@pytest.mark.parametrize("gamma", [1.5, 2])
def test_the_tiny_losses_of_easy_logits_keep_their_digits(backend, gamma):
    inputs = torch.linspace(-25, 0, 500)[:, None]
    expected = [math.log1p(math.exp(x)) / (1 + math.exp(-x)) ** gamma for x in inputs.flatten().tolist()]
    for sign, label in ((1, 1), (-1, 0)):
        loss, _ = kernel(backend, sign * inputs, torch.full((500,), label), -1, gamma)
        assert_close(loss.flatten(), torch.tensor(expected), rtol=1e-5, atol=0)


@pytest.mark.multiprocessors
@pytest.mark.parametrize("shape", [(), (2, 5), (1, 5), (2, 5, 1), (2, 1, 1), (1, 1, 5), (2, 5, 5)])
def test_a_weight_is_for_rows_or_broadcasts(backend, shape):
    (inputs, labels), weight = labelled(2, 5, 5), torch.rand(shape)
    loss, *grads = kernel(backend, inputs, labels, weight=weight)
    assert_near(loss, kernel(backend, inputs, labels)[0] * (weight[..., None] if len(shape) == 2 else weight))
    assert_near(grads, exact(inputs, labels, weight=weight)[1:])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("padding", [NAN, INF, -INF])
def test_weight_zero_gives_exactly_zero(backend, padding, reduction):
    (inputs, labels), weight = labelled(20, 8), torch.arange(20) % 2 == 0
    clean = kernel(backend, inputs, labels, reduction=reduction, weight=weight)
    inputs[1::4], labels[3::4] = padding, -1
    assert_same(kernel(backend, inputs, labels, reduction=reduction, weight=weight), clean)
    assert_near(exact(inputs, labels, reduction=reduction, weight=weight), clean)
    assert not clean[1][~weight].any()


@pytest.mark.parametrize("classes", [7, 8])
@pytest.mark.parametrize("gamma", [1.5, 2])
def test_a_bad_logit_or_label_shows_there_alone(backend, gamma, classes):
    inputs, labels = labelled(12, classes)
    clean, bad = kernel(backend, inputs, labels, gamma=gamma), torch.zeros(12, classes, dtype=torch.bool)
    inputs[0, :3], labels[4:8] = torch.tensor([NAN, INF, -INF]), torch.tensor([-1, classes + 1, 2**32 + 1, -(2**63)])
    bad[0, :3] = bad[4:8] = True
    for found, expected in zip(kernel(backend, inputs, labels, gamma=gamma), clean, strict=True):
        assert_same(found.isfinite(), ~bad)
        assert_same(found[~bad], expected[~bad])
    assert_same(reference.sigmoid_focal_loss(inputs, labels, gamma=gamma).isfinite(), ~bad)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("target_dtype", [torch.bfloat16, torch.float32])
def test_the_result_has_the_dtype_of_torchvisions(backend, target_dtype, autocast):
    inputs, targets = torch.randn(9).bfloat16().to(backend.device), torch.rand(9).to(backend.device, target_dtype)
    with torch.autocast(backend.device.type, dtype=torch.bfloat16, enabled=autocast):
        expected = torchvision.ops.sigmoid_focal_loss(inputs, targets)
        assert_close(ops.sigmoid_focal_loss(inputs, targets), expected, rtol=0.05, atol=1e-3)


@given(
    seed=make.seeds,
    rows=make.sizes_around(64, 256),
    classes=st.sampled_from([1, 2, 3, 4, 5, 16, 17]),
    dtype=make.dtypes,
    view=make.views,
    gamma=st.sampled_from([0.3, 2]),
    reduction=st.sampled_from(REDUCTIONS),
    dense=st.tuples(st.booleans(), st.booleans()),
)
def test_any_input_gives_the_reference_result(backend, seed, rows, classes, dtype, view, gamma, reduction, dense):
    torch.manual_seed(seed)
    inputs, labels = labelled(rows, classes)
    targets = torch.rand(rows, classes).to(dtype) if dense[0] else labels
    weight = torch.randn(rows, classes if dense[1] else 1).relu()
    arguments = inputs.to(dtype), targets, 0.25, gamma, reduction
    results = kernel(backend, *arguments, weight=weight, view=view)
    assert_near(results, exact(*arguments, weight=weight), max(2e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 1.5}, "Invalid argument: alpha"),
        ({"gamma": -1}, "gamma must be"),
        ({"reduction": "average"}, "Invalid argument: reduction"),
        ({"inputs": torch.zeros(5, 3).long()}, "inputs must be"),
        ({"targets": torch.zeros(5)}, r"targets must have shape \[5, 3\]"),
        ({"targets": torch.zeros(4).long()}, r"targets must have shape \[5\]"),
        ({"weight": torch.zeros(3)}, r"\[1, classes\] weighs the classes\), got shape \[3\]"),
        ({"weight": torch.zeros(5, 2)}, "weight must have"),
        ({"weight": torch.zeros(1, 5, 3)}, "weight must have"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ops.sigmoid_focal_loss(**{"inputs": torch.zeros(5, 3), "targets": torch.zeros(5).long()} | change)


@pytest.mark.parametrize(("reduction", "forward_launches"), [("none", 1), ("sum", 2)])
def test_launch_counts(emulator, reduction, forward_launches):
    inputs, labels = labelled(600, 5)
    loss = ops.sigmoid_focal_loss(inputs.requires_grad_(), labels, reduction=reduction, weight=torch.rand(600))
    assert emulator.launches == forward_launches
    loss.sum().backward()
    assert (emulator.launches, emulator.reads) == (forward_launches + 1, 0)
