import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import INF, NAN, assert_same, call, clustered_boxes, dtypes, seeds, sizes_around, spoiled, views
from tests.toolchain.cuda import disassembly


def inputs(images=2, priors=70, classes=21, boxes=5):
    return {
        "deltas": torch.randn(images, priors, 4) * 3,
        "logits": torch.randn(images, priors, classes) * 4,
        "priors": clustered_boxes(priors, objects=1),
        "gt_boxes": clustered_boxes(images, boxes, objects=1),
        "gt_labels": torch.randint(max(classes - 1, 1), (images, boxes)),
        "matches": torch.randint(-2, boxes if classes > 1 else 0, (images, priors)),
    }


def both_ways(function, arguments, grads):
    leaves = {name: arguments[name].detach().requires_grad_() for name in ("deltas", "logits")}
    losses = function(**arguments | leaves)
    return [*losses, *torch.autograd.grad(losses, [*leaves.values()], [grad.to(losses[0]) for grad in grads])]


def on(backend, view=None):
    return lambda **arguments: call(backend, "multibox_losses", view=view, **arguments)


@given(seeds, sizes_around(16, 256), sizes_around(4, 16, 128).filter(bool), sizes_around(1), dtypes, views)
def test_any_input_gives_the_float64_reference_result(backend, seed, priors, classes, boxes, dtype, view):
    torch.manual_seed(seed)
    arguments = inputs(2, priors, classes, boxes)
    arguments |= {name: arguments[name].to(dtype) for name in ("deltas", "logits")}
    grads = torch.randn(2, 2, priors) * (torch.rand(2, 2, priors) < 0.5)
    exact = {name: x.double() if x.is_floating_point() else x for name, x in arguments.items()}
    actual, expected = (
        both_ways(on(backend, view), arguments, grads),
        both_ways(reference.multibox_losses, exact, grads),
    )
    assert [x.dtype for x in actual] == [torch.promote_types(dtype, torch.float32)] * 2 + [dtype] * 2
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = {torch.float64: 1e-11, torch.float32: 1e-5}.get(ours.dtype, 1e-2)
        assert_close(ours.double(), theirs, rtol=tolerance, atol=20 * tolerance)


@pytest.mark.parametrize("share", [0.05, 1])
@pytest.mark.parametrize("classes", [2, 24, 25, 33, 81, 257, 384, 385])
def test_rows_of_any_length_with_few_or_all_gradients(backend, classes, share):
    """A CUDA lane takes 24 logits, a block stages rows of up to 384, and a warp clears fewer rows as they grow."""
    arguments = inputs(1, 131, classes)
    grads = torch.randn(2, 1, 131) * (torch.rand(2, 1, 131) < share)
    expected = both_ways(reference.multibox_losses, arguments, grads)
    assert_close(both_ways(on(backend), arguments, grads), expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("classes", [3, 21, 1204])
def test_class_losses_keep_fp32_accuracy_at_any_offset(backend, classes):
    arguments = inputs(classes=classes)
    arguments["logits"] = arguments["logits"] * torch.rand(2, 70, 1) * 20 + torch.randn(2, 70, 1) * 1e4
    expected = reference.multibox_losses(**arguments | {"logits": arguments["logits"].double()})[0]
    assert_close(on(backend)(**arguments)[0].double(), expected, rtol=1e-6, atol=1e-6)


def test_bad_values_stay_in_their_rows_and_rows_without_a_gradient_get_exactly_zero(backend):
    clean = inputs(priors=300)
    dirty = clean | {name: spoiled(clean[name], 0.02) for name in ("deltas", "logits")}
    bad = torch.cat([dirty[name] != clean[name] for name in ("deltas", "logits")], 2).any(2)
    grads = torch.randn(2, 2, 300) * ~bad
    actual, expected = both_ways(on(backend), dirty, grads), both_ways(on(backend), clean, grads)
    assert_same([x[~bad] for x in actual], [x[~bad] for x in expected])
    assert not any(grad[bad].any() for grad in actual[2:])
    assert actual[0][dirty["logits"].isnan().any(2)].isnan().all()


def test_masked_classes_cost_nothing(backend):
    arguments = inputs(1, 1, 40) | {"logits": torch.full((1, 1, 40), -INF), "matches": torch.tensor([[0]])}
    arguments["gt_labels"][0, 0], arguments["logits"][0, 0, 38:] = 38, 5
    assert_close(on(backend)(**arguments)[0], torch.tensor([[2.0]]).log())


def test_a_match_or_label_out_of_range_gives_nan_there_alone(backend):
    arguments = inputs(1, 6, classes=3, boxes=4) | {"matches": torch.tensor([[0, 1, 2, 4, 2**63 - 1, -(2**63)]])}
    arguments["gt_labels"], arguments["gt_boxes"][0, 3] = torch.tensor([[1, 2, -1, 2**63 - 1]]), NAN
    losses = on(backend)(**arguments)
    assert [x.isnan().tolist() for x in losses] == [[[False, True, True, True, True, False]]] * 2
    assert_close(losses, reference.multibox_losses(**arguments), equal_nan=True)


@pytest.mark.parametrize("name", inputs())
def test_a_direct_call_with_a_wrong_shape_or_dtype_is_refused_by_name(backend, name):
    arguments = {key: x.to(backend.device) for key, x in inputs().items()}
    grads = torch.ones(2, 2, 70, device=backend.device)
    for wrong in arguments[name][None], arguments[name].bool():
        tensors = (arguments | {name: wrong}).values()
        with pytest.raises(RuntimeError, match=f"{name} must"):
            torch.ops.fastdet.multibox_losses(*tensors, 0.1, 0.2)
        with pytest.raises(RuntimeError, match=f"{name} must"):
            torch.ops.fastdet.multibox_losses_backward(*grads, *tensors, 0.1, 0.2)


def test_wrong_gradients_stds_and_class_counts_are_refused():
    with pytest.raises(RuntimeError, match="box_grads must have shape"):
        torch.ops.fastdet.multibox_losses_backward(torch.ones(2, 70), torch.ones(2), *inputs().values(), 0.1, 0.2)
    with pytest.raises(RuntimeError, match="stds must be positive"):
        ops.multibox_losses(**inputs(), stds=(0.1, NAN))
    with pytest.raises(RuntimeError, match="logits must have 1 to"):
        ops.multibox_losses(**inputs(classes=0))


def test_one_launch_each_way_and_no_wait(emulator):
    both_ways(ops.multibox_losses, inputs(), torch.ones(2, 2, 70))
    assert (emulator.launches, emulator.reads) == (2, 0)


@pytest.mark.parametrize(
    ("kernel", "instruction"), [("forward_kernel<float, true>", "STS"), ("backward_kernel<float>", "STG.E")]
)
def test_the_gpu_stages_and_clears_logits_16_bytes_at_a_time(kernel, instruction):
    (code,) = (code for name, code in disassembly(90, "multibox").items() if kernel in name)
    assert code.count(f"{instruction}.128") > 1  # a box's gradient is one
