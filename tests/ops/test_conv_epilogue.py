import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fastdet.ops import FrozenNorm, conv_epilogue, reference
from tests.ops.resampling.test_machine_code import widths
from tests.toolchain.cuda import disassembly

LAYOUTS = [torch.contiguous_format, torch.channels_last]
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def results(function, shape, dtype, layout, device, *, affine="bias", factors=(), exact=False, **options):
    """The output and every gradient, on values that depend only on `shape` and `dtype`."""
    generator, leaves = torch.Generator().manual_seed(0), []

    def draw(*sizes, leaf=True):
        values = torch.randn(sizes, generator=generator).to(dtype).to(device, torch.float64 if exact else dtype)
        values = values.contiguous(memory_format=layout) if len(sizes) == 4 else values
        if leaf:
            leaves.append(values.requires_grad_())
        return values

    images, channels, height, width = shape
    input, bias, norm = draw(*shape), draw(channels) if affine == "bias" else None, None
    if affine == "norm":
        norm = FrozenNorm(
            draw(channels, leaf=False), draw(channels, leaf=False).abs(), draw(channels), draw(channels), 1
        )
    residuals = [draw(images, channels, height // factor, width // factor) for factor in factors]
    output = function(input, bias, norm=norm, residuals=residuals, **options)
    return output, *torch.autograd.grad(output, leaves, draw(*output.shape, leaf=False))


def assert_matches_float64(backend, shape, dtype, layout, **options):
    ours = results(conv_epilogue, shape, dtype, layout, backend.device, **options)
    exact = results(reference.conv_epilogue, shape, dtype, layout, "cpu", exact=True, **options)
    assert ours[0].dtype == dtype and ours[0].is_contiguous(memory_format=layout)
    for one, other in zip(ours, exact, strict=True):
        assert_close(one.cpu().double(), other, rtol=0, atol=TOLERANCES[dtype] * max(1, other.abs().max().item()))


common = {
    "channels": st.sampled_from([1, 2, 3, 8, 18, 24, 33]),
    "dtype": st.sampled_from(list(TOLERANCES)),
    "affine": st.sampled_from(["none", "bias", "norm"]),
    "relu": st.booleans(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    sides=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    factors=st.lists(st.sampled_from([1, 2, 4]), max_size=4),
    **common,
)
def test_residuals_match_float64(backend, layout, sides, factors, channels, dtype, affine, relu):
    shape = (2, channels, *(side * max(factors, default=1) for side in sides))
    assert_matches_float64(backend, shape, dtype, layout, affine=affine, factors=factors, relu=relu)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(sides=st.tuples(st.integers(2, 40), st.integers(2, 40)), ceil_mode=st.booleans(), **common)
def test_pooling_matches_float64(backend, layout, sides, ceil_mode, channels, dtype, affine, relu):
    options = {"affine": affine, "relu": relu, "pool": True, "ceil_mode": ceil_mode}
    assert_matches_float64(backend, (2, channels, *sides), dtype, layout, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 71, 73), (3, 259, 3, 3), (1, 1032, 2, 3), (2, 40, 38, 38)], ids=str)
def test_long_planes_and_deep_pixels_span_several_blocks(backend, layout, pool, shape):
    assert_matches_float64(backend, shape, torch.float32, layout, affine="norm", relu=True, pool=pool)


@pytest.mark.parametrize("pool", [False, True])
def test_any_number_of_residuals_also_before_a_pool(backend, pool):
    options = {"factors": [1, 2, 1, 8, 4, 1, 1, 2, 2], "relu": True, "pool": pool}
    assert_matches_float64(backend, (1, 6, 8, 16), torch.float32, torch.channels_last, affine="norm", **options)


def test_the_reference_is_torchs_layers():
    norm, x, coarse = nn.BatchNorm2d(3).eval(), torch.randn(2, 3, 6, 10), torch.randn(2, 3, 3, 5)
    frozen = FrozenNorm(
        *(t.data.uniform_(0.5, 2) for t in (norm.running_mean, norm.running_var, norm.weight, norm.bias))
    )
    wanted = nn.MaxPool2d(2)((norm(x) + nn.Upsample(scale_factor=2)(coarse)).relu())
    assert_close(reference.conv_epilogue(x, norm=frozen, residuals=[coarse], relu=True, pool=True), wanted)


def test_mixed_dtypes_layouts_and_strides(backend):
    wide = torch.randn(2, 16, 7, 9, device=backend.device).half()
    input, bias = wide[:, 3:11, 1:, 1:], torch.randn(16, device=backend.device)[::2]
    residual = torch.randn(2, 3, 4, 8, device=backend.device).half().permute(0, 3, 1, 2)
    for residuals in ([residual], [residual.float()]):
        assert_close(
            conv_epilogue(input, bias, residuals=residuals), reference.conv_epilogue(input, bias, residuals=residuals)
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool", [False, True])
def test_nan_passes_and_stays_in_its_channel_and_ties_go_to_the_first(backend, layout, pool):
    found = []
    for function in (conv_epilogue, reference.conv_epilogue):
        input = torch.ones(2, 3, 5, 5, device=backend.device).contiguous(memory_format=layout)
        input[0, 1, 0, 0] = input[0, 1, 4, 4] = torch.nan
        input[1, 1, 2, 3] = torch.inf
        leaves = [input.requires_grad_(), *torch.ones(2, 3, device=backend.device, requires_grad=True)]
        norm = FrozenNorm(*torch.ones(2, 3, device=backend.device), *leaves[1:])
        output = function(input, norm=norm, relu=True, pool=pool, ceil_mode=True)
        found.append((output, *torch.autograd.grad(output, leaves, torch.ones_like(output))))
    assert_close(*found, equal_nan=True)
    assert found[0][2].isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_repeat_bit_for_bit(backend, layout):
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(results(conv_epilogue, (3, 20, 40, 36), torch.float32, layout, backend.device, affine="norm"))
    finally:
        torch.set_num_threads(threads)
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "options"), [((0, 3, 4, 4), {"factors": [2]}), ((2, 3, 1, 4), {"pool": True})])
def test_empty_output_has_zero_gradients(backend, shape, options):
    output, *grads = results(conv_epilogue, shape, torch.float32, LAYOUTS[0], backend.device, relu=True, **options)
    assert output.numel() == 0 and not any(grad.any() for grad in grads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": torch.zeros(3, 4, 6)}, "input must have shape"),
        ({"input": torch.zeros(1, 3, 4, 6).long()}, "floating-point"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \[3\]"),
        ({"bias": torch.zeros(3, device="meta")}, "one device"),
        ({"norm": FrozenNorm(torch.zeros(2), *torch.ones(3, 3))}, "norm.running_mean must have shape"),
        ({"norm": FrozenNorm(None, *torch.ones(3, 3))}, "norm needs"),
        ({"norm": FrozenNorm(*torch.ones(4, 3)), "bias": torch.zeros(3)}, "a bias or a norm"),
        ({"residuals": torch.zeros(1, 3, 4, 6)}, "sequence of tensors"),
        ({"residuals": [torch.zeros(1, 3, 2, 2)]}, r"residuals\[0\] must have the input's height and width"),
        ({"residuals": [torch.zeros(1, 2, 4, 6)]}, r"residuals\[0\] must have shape"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        conv_epilogue(**{"input": torch.zeros(1, 3, 4, 6), **arguments})


def test_one_launch_forward_and_two_backward(emulator):
    results(conv_epilogue, (2, 8, 4, 4), torch.float32, LAYOUTS[1], "cpu", affine="norm", factors=[1, 1], relu=True)
    assert (emulator.launches, emulator.reads) == (3, 0)


@pytest.mark.parametrize(("pool", "residuals"), [(0, 2), (2, 0)])
def test_opcheck(pool, residuals):
    input, *others = (
        torch.randn(2, 4, 6 >> k, 10 >> k).to(memory_format=LAYOUTS[1]).requires_grad_() for k in (0, 0, 1)
    )
    norm = [torch.rand(4, requires_grad=True), torch.rand(4, requires_grad=True), torch.rand(4), torch.rand(4), 1e-5]
    torch.library.opcheck(torch.ops.fastdet.conv_epilogue, (input, *norm, True, pool, others[:residuals]))


@pytest.mark.parametrize(
    "name", ["forward_kernel", "upsample_add_kernel", "backward_kernel", "pool_kernel", "unpool_kernel"]
)
def test_kernels_move_maps_16_bytes_at_a_time(name):
    packed = [
        code for title, code in disassembly(90, "epilogue").items() if f"::{name}<" in title and ", 1, " not in title
    ]
    assert len(packed) == (4 if "pool" in name else 8)
    assert all(16 in widths(code, "LDG") & widths(code, "STG") for code in packed)
