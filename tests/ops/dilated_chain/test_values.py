"""The output, every gradient and the running statistics, against the float64 reference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from fastdet.ops.dilated_chain import steps
from tests.ops.dilated_chain.chains import (
    LAYOUTS,
    TOLERANCE,
    assert_identical,
    assert_matches_reference,
    assert_near,
    expected_results,
    norms_of,
    random_chain,
    random_map,
    reference_of,
    results,
)

layouts = pytest.mark.parametrize("layout", LAYOUTS)
modes = pytest.mark.parametrize("training", [False, True], ids=["running", "batch"])


@pytest.mark.multiprocessors
@layouts
@modes
def test_the_default_chain_matches_the_reference(backend, layout, training):
    chain = random_chain(100, 12, 48, (1, 2, 3), training=training, device=backend.device)
    actual = assert_matches_reference(chain, random_map(2, 100, 10, 13, layout=layout, device=backend.device))
    assert actual["output"].is_contiguous(memory_format=LAYOUTS[layout])
    assert actual["input"].is_contiguous(memory_format=LAYOUTS[layout])


@layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_dtype_matches_the_reference(backend, layout, dtype):
    chain = random_chain(52, training=True, device=backend.device).to(dtype)
    actual = assert_matches_reference(
        chain, random_map(2, 52, 7, 10, layout=layout, dtype=dtype, device=backend.device)
    )
    assert {x.dtype for x in actual.values()} == {dtype, torch.int64}


@pytest.mark.multiprocessors
@layouts
@pytest.mark.parametrize(
    ("channels", "growth", "bottleneck", "shape"),
    [
        (1, 1, 1, (3, 4, 5)),
        (49, 5, 49, (1, 1, 97)),
        (97, 3, 7, (2, 97, 1)),
        (5, 50, 6, (9, 1, 1)),
        (4, 2, 4, (35, 2, 3)),
        (131, 1, 49, (1, 3, 43)),  # CUDA splits the input's channels, and has four jobs for blocks of three
        (4, 116, 4, (1, 2, 3)),  # and the grown channels, which it adds to a bottleneck
        (3, 1, 2, (2, 33, 34)),  # more spans than threads to add them
    ],
)
def test_sizes_past_each_tile(backend, layout, channels, growth, bottleneck, shape):
    chain = random_chain(channels, growth, bottleneck, training=True, device=backend.device)
    assert_matches_reference(chain, random_map(shape[0], channels, *shape[1:], layout=layout, device=backend.device))


@pytest.mark.parametrize("dilations", [(1,), (4, 7), (1, 2) * 8])
def test_any_depth_and_dilation(backend, dilations):
    chain = random_chain(3, 2, 4, dilations, device=backend.device)
    assert_matches_reference(chain, random_map(2, 3, 5, 7, device=backend.device))


def test_a_huge_dilation_reaches_only_padding(backend):
    chain, input = random_chain(dilations=(9,), device=backend.device), random_map(2, 8, 3, 4, device=backend.device)
    expected = results(chain, input)
    chain.layers[0].conv2.dilation = (2**62, 2**62)
    assert_identical(results(chain, input), expected)


@pytest.mark.parametrize("frozen", [(0,), (1, 2), (0, 2, 3, 4)])
def test_each_norm_keeps_its_own_mode(backend, frozen):
    chain = random_chain(dilations=(1, 2, 3), training=True, device=backend.device)
    for index in frozen:
        norms_of(chain)[index].eval()
    assert_matches_reference(chain, random_map(2, 8, 5, 6, device=backend.device))


@layouts
@pytest.mark.parametrize("first", [None, 0.0], ids=["plain", "outlier-first"])
def test_batch_variance_survives_a_large_mean(backend, layout, first):
    chain = random_chain(dilations=(1,), training=True, device=backend.device)
    chain.layers[0].norm1.momentum = 1.0
    input = random_map(3, 8, 20, 21, layout=layout, device=backend.device) + 30_000
    if first is not None:
        input[0, :, 0, 0] = first
    chain(input)
    variance, mean = torch.var_mean(input.double(), (0, 2, 3))
    torch.testing.assert_close(chain.layers[0].norm1.running_mean, mean.float(), rtol=2e-7, atol=0)
    torch.testing.assert_close(chain.layers[0].norm1.running_var, variance.float(), rtol=1e-4, atol=0)


@pytest.mark.multiprocessors
@layouts
def test_batch_statistics_of_a_map_that_takes_long_spans(backend, layout):
    input = random_map(1, 190, 79, 81, layout=layout, device=backend.device) + 100
    plan = steps.Plan(1, 1, [1], [1, 1], [0.0, 0.0])
    normed, count = plan.sizes(190)
    table = torch.ops.fastdet._chain_fold(input, input.new_ones(count), input.new_ones(2 * normed), *plan)
    variance, mean = torch.var_mean(input.double(), (0, 2, 3))
    torch.testing.assert_close(table[steps.MEAN_ROW, :190], mean.float(), rtol=2e-7, atol=0)
    torch.testing.assert_close(table[steps.VARIANCE_ROW, :190], variance.float(), rtol=1e-5, atol=0)


def test_a_large_running_mean_costs_no_digits(backend):
    chain = random_chain(device=backend.device)
    with torch.no_grad():
        chain.project.weight[:, :8] = 0  # or the input itself would hide the layers
        for layer in chain.layers:
            layer.norm1.running_mean[:8] += 30_000
    assert_matches_reference(chain, random_map(2, 8, 5, 6, device=backend.device) + 30_000)


def test_a_constant_channel_and_a_zero_norm_weight(backend):
    chain, input = random_chain(training=True, device=backend.device), random_map(2, 8, 5, 6, device=backend.device)
    input[:, 2] = 7.3
    for norm in norms_of(chain):
        norm.weight.data[1] = 0
    assert_matches_reference(chain, input)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@layouts
def test_a_bad_value_spoils_only_the_pixels_that_see_it(backend, layout, value):
    chain = random_chain(7, device=backend.device)
    input = random_map(2, 7, 9, 10, layout=layout, device=backend.device)
    clean = results(chain, input)
    input[1, :, 8, 9] = value
    spoilt = results(chain, input)
    finite = reference_of(chain)(input.cpu().double()).isfinite().to(backend.device)
    assert torch.equal(spoilt["output"].isfinite(), finite)
    assert torch.equal(spoilt["output"][finite], clean["output"][finite])
    assert torch.equal(spoilt["input"][0], clean["input"][0])
    assert not spoilt["layers.0.conv1.weight"].isfinite().all()  # a gradient scaler must notice


@modes
@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4)])
def test_empty_input_gives_empty_output_and_changes_no_statistic(backend, training, shape):
    chain = random_chain(training=training, device=backend.device)
    actual = results(chain, torch.empty(shape, device=backend.device))
    assert actual["output"].shape == actual["input"].shape == shape
    assert not any(actual[name].any() for name, _ in chain.named_parameters())
    assert all(torch.equal(actual[name], x) for name, x in chain.named_buffers() if x.is_floating_point())


VIEWS = {
    "dense": lambda x: x,
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x),
    "channel slice": lambda x: torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]],
    "every other column": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "transposed": lambda x: x.mT,
    "expanded": lambda x: x[:1].expand_as(x),
}


@layouts
@pytest.mark.parametrize("view", list(VIEWS)[1:])
def test_any_strides_of_input_and_gradient(backend, layout, view):
    chain = random_chain(device=backend.device)
    input, grad = (VIEWS[view](random_map(2, 8, 4, 5, layout=layout, device=backend.device)) for _ in range(2))
    actual, expected = results(chain, input, grad), results(reference_of(chain), input.cpu().double(), grad)
    for name in expected:
        assert_near(actual[name], expected[name], TOLERANCE[torch.float32], name)


class ReluMargin(TorchFunctionMode):
    """How near zero any ReLU's input came. Rounding can flip such a ReLU, which changes a gradient by a step."""

    smallest = float("inf")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is F.batch_norm:
            self.smallest = min(self.smallest, result.detach().abs().min().item())
        return result


def around(*edges):
    return st.integers(1, 9) | st.sampled_from([edge + step for edge in edges for step in (-1, 0, 1)])


@given(
    widths=st.tuples(around(16, 48, 96, 128), around(12), around(16, 48)),
    dilations=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 2), around(32, 96, 128)),
    dtype=st.sampled_from(list(TOLERANCE)),
    layout=st.sampled_from(list(LAYOUTS)),
    view=st.sampled_from(list(VIEWS)),
    training=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_chain_matches_the_reference(backend, widths, dilations, shape, dtype, layout, view, training, seed):
    assume(not training or shape[0] * shape[1] * shape[2] > 4)
    torch.manual_seed(seed)
    chain = random_chain(*widths, dilations, training=training, device=backend.device).to(dtype)
    input = VIEWS[view](random_map(shape[0], widths[0], *shape[1:], layout=layout, dtype=dtype, device=backend.device))
    with ReluMargin() as margin:
        expected = expected_results(chain, input)
    actual = results(chain, input)
    for name in expected if margin.smallest > 1e-5 else ["output"]:
        assert_near(actual[name], expected[name], 10 * TOLERANCE[dtype], name)


def test_reruns_are_bit_identical(backend):
    chain, input = random_chain(training=True, device=backend.device), random_map(3, 8, 11, 12, device=backend.device)
    assert_identical(results(chain, input), results(chain, input))


def test_the_order_of_blocks_and_threads_changes_no_bit(emulator):
    chain, input = random_chain(130, training=True), random_map(2, 130, 11, 12, layout="channels_last")
    first = results(chain, input)
    emulator.reset(seed=7)
    assert_identical(results(chain, input), first)


def test_the_fused_passes_give_the_same_bits_on_any_number_of_threads():
    chain, input = random_chain(100, training=True), random_map(4, 100, 15, 16)
    chain.project.weight.data.copy_(torch.randint(-1, 2, chain.project.weight.shape))  # makes the library's part exact
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append({k: v for k, v in results(chain, input).items() if k.startswith(("layers", "input"))})
    finally:
        torch.set_num_threads(before)
    assert_identical(*runs)


def test_calls_from_several_python_threads(backend):
    chain = random_chain(training=True, device=backend.device)
    inputs = [random_map(2, 8, 4, 3 + i, device=backend.device) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: results(chain, x), inputs))
    for input, actual in zip(inputs, together, strict=True):
        for name, expected in results(chain, input).items():
            torch.testing.assert_close(actual[name], expected)


@pytest.mark.parametrize(("training", "forward", "backward"), [(False, 5, 21), (True, 19, 27)])
def test_launch_counts(emulator, training, forward, backward):
    output = random_chain(dilations=(1, 2, 3), training=training)(random_map(2, 8, 3, 3))
    assert emulator.launches == forward
    output.sum().backward()
    assert (emulator.launches, emulator.reads) == (forward + backward, 0)


@pytest.mark.slow
def test_ten_times_the_usual_size():
    chain = random_chain(768, 12, 48, (1, 2, 3))
    input = random_map(1, 768, 38, 38, layout="channels_last")
    with torch.no_grad():
        output = chain(input.expand(80, -1, -1, -1))
        assert_near(output[-1:], reference_of(chain)(input.double()), TOLERANCE[torch.float32])
