import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import INF, NAN, assert_same, dtypes, seeds, views
from tests.toolchain.cuda import disassembly

SHAPES = [(9, 17), (5, 8), (2, 3)]
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def inputs(shapes=SHAPES, batch=2, queries=19, heads=2, channels=8, points=3, dtype=torch.float32):
    """Some samples lie across the border, and some beyond it."""
    value = torch.randn(batch, sum(height * width for height, width in shapes), heads, channels).to(dtype)
    size, real = (batch, queries, heads, len(shapes), points), torch.promote_types(dtype, torch.float32)
    return value, shapes, torch.rand(*size, 2, dtype=real) * 1.4 - 0.2, torch.randn(size, dtype=real)


def formula(value, shapes, locations, weights):
    """By `grid_sample`, as models do without a kernel."""
    total = 0
    for level, pixels in enumerate(value.split([height * width for height, width in shapes], 1)):
        maps = pixels.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, shapes[level])
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(maps, grid, align_corners=False).unflatten(0, value.shape[::2])
        total = total + torch.einsum("bhdqp,bqhp->bqhd", samples, weights[:, :, :, level])
    return total.flatten(2)


def both_ways(function, value, shapes, locations, weights, device="cpu", view=torch.clone, grad=None):
    """The result and the three gradients, on the CPU."""
    leaves = [view(x.to(device)).requires_grad_() for x in (value, locations, weights)]
    output = function(leaves[0], shapes, *leaves[1:])
    if grad is None:  # exact in every dtype
        grad = torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(0)) / 8
    grads = torch.autograd.grad(output, leaves, view(grad.to(output)))
    return [x.detach().cpu() for x in (output, *grads)]


def ours(backend, *arguments, **options):
    return both_ways(ops.deformable_attention, *arguments, device=backend.device, **options)


def check(backend, value, shapes, locations, weights, **options):
    found = ours(backend, value, shapes, locations, weights, **options)
    exact = both_ways(reference.deformable_attention, value.double(), shapes, locations.double(), weights.double())
    for one, other, like in zip(found, exact, (value, value, locations, weights), strict=True):
        assert one.dtype == like.dtype
        largest = float(other.abs().max()) if other.numel() else 0
        assert_close(one.double(), other, rtol=0, atol=TOLERANCES[like.dtype] * largest)


def test_the_reference_is_the_grid_sample_formula():
    arguments = inputs(dtype=torch.float64)
    assert_close(both_ways(reference.deformable_attention, *arguments), both_ways(formula, *arguments))


@given(
    seed=seeds,
    shapes=st.lists(st.tuples(*[st.sampled_from([1, 2, 7, 8, 9, 17])] * 2), min_size=1, max_size=4),
    queries=st.sampled_from([1, 7, 15, 16, 17, 40]),
    heads=st.integers(1, 3),
    channels=st.sampled_from([1, 3, 4, 9, 16, 32, 36]),
    points=st.integers(1, 5),
    dtype=dtypes,
    view=views,
)
def test_results_and_gradients_match_the_reference(
    backend, seed, view, shapes, queries, heads, channels, points, dtype
):
    torch.manual_seed(seed)
    check(backend, *inputs(shapes, 1 + seed % 2, queries, heads, channels, points, dtype), view=view)


@pytest.mark.parametrize(
    "sizes",
    [
        {"shapes": [(3, 2)] * 16, "queries": 5},
        {"points": 37, "queries": 5},
        {"channels": 132, "queries": 5},
        {"shapes": [(3, 3), (20, 30), (1, 1)], "queries": 150, "dtype": torch.float16},
        {"shapes": [(1, 4200)], "batch": 1, "heads": 1, "queries": 1025, "points": 32, "dtype": torch.float64},
    ],
    ids=["levels", "points", "channels", "tiles in parts", "over 32 words of marks"],
)
def test_unusual_sizes(backend, sizes):
    value, shapes, locations, weights = inputs(**sizes)
    check(backend, value, shapes, locations.sort(dim=4).values * 0.1 if len(shapes) == 1 else locations, weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("channels", "points"), [(8, 1), (32, 4), (40, 3), (12, 3)])
def test_half_precision_in_packs_of_eight_and_of_four(backend, channels, points, dtype):
    check(backend, *inputs(channels=channels, points=points, dtype=dtype))


@pytest.mark.slow
def test_a_batch_may_have_more_elements_than_an_int_counts(backend):
    value = torch.empty(3, 1 << 25, 1, 32, dtype=torch.float16, device=backend.device)
    value[:, -1] = torch.arange(1.0, 4).view(3, 1, 1)
    last_pixel = torch.tensor([1 - 2**-14, 1 - 2**-13], device=backend.device).expand(3, 1, 1, 1, 1, 2)
    output = ops.deformable_attention(value, [(1 << 12, 1 << 13)], last_pixel, torch.ones_like(last_pixel[..., 0]))
    assert output[:, 0].tolist() == [[image] * 32 for image in (1, 2, 3)]


def test_all_samples_may_crowd_on_the_corner_of_four_tiles(backend):
    value, shapes, locations, weights = inputs([(16, 16)], queries=100)
    check(backend, value, shapes, 0.5 + locations / 100, weights)


def test_samples_on_the_centres_of_pixels_get_grid_samples_slope(backend):
    """The slope jumps there, and that is where an encoder's samples are when its training starts."""
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("grid_sample rounds otherwise without fused multiply-adds")
    value, shapes, locations, weights = inputs([(21, 42)], batch=1, queries=42, heads=1, points=7)
    centres, offsets = torch.arange(42.0).view(1, 42, 1, 1, 1) + 0.5, torch.arange(-3.0, 4)
    locations = torch.stack([centres / side + offsets / side for side in (42, 21)], -1)
    expected = both_ways(formula, value, shapes, locations, weights)
    assert_close(ours(backend, value, shapes, locations, weights), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "sizes",
    [{name: 0} for name in ("batch", "queries", "heads", "channels", "points")]
    + [{"shapes": shapes} for shapes in ([(0, 4)], [(3, 0), (4, 5), (0, 2), (2, 2), (0, 0)])],
    ids=str,
)
def test_empty_dimensions(backend, sizes):
    check(backend, *inputs(**sizes))


@pytest.mark.parametrize("bad", [NAN, INF, -INF, 3e38, -3e38, 1e10])
def test_a_bad_location_is_off_the_map(backend, bad):
    value, shapes, locations, weights = inputs()
    chosen = torch.rand(locations.shape) < 0.2
    spoiled, outside = locations.masked_fill(chosen, bad), locations.masked_fill(chosen, -1)
    assert_same(ours(backend, value, shapes, spoiled, weights), ours(backend, value, shapes, outside, weights))
    check(backend, value, shapes, spoiled, weights)


@pytest.mark.parametrize("bad", [NAN, INF, 1e30])
def test_a_bad_pixel_weight_or_gradient_reaches_only_what_depends_on_it(backend, bad):
    value, shapes, locations, weights = inputs()
    grad = torch.randn(2, 19, 16)
    clean = ours(backend, value, shapes, locations, weights, grad=grad)

    def spoil(fill):
        value[0, 0], weights[1, 3, 0, 0], grad[1, 7, 8:] = fill, fill, fill

    spoil(NAN)
    reached = both_ways(reference.deformable_attention, value, shapes, locations, weights, grad=grad)
    spoil(bad)
    found = ours(backend, value, shapes, locations, weights, grad=grad)
    for one, before, reference_result in zip(found, clean, reached, strict=True):
        assert 0 < reference_result.isnan().float().mean() < 0.5
        assert_same(one[~reference_result.isnan()], before[~reference_result.isnan()])


def test_gradients_match_finite_differences(backend):
    value, shapes, *rest = inputs(queries=3, dtype=torch.float64)
    leaves = [x.to(backend.device).requires_grad_() for x in (value, *rest)]
    assert torch.autograd.gradcheck(lambda x, *y: ops.deformable_attention(x, shapes, *y), leaves, fast_mode=True)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone_is_the_same(backend, wanted):
    value, shapes, *rest = inputs(dtype=torch.bfloat16)
    expected = ours(backend, value, shapes, *rest, grad=torch.ones(2, 19, 16))[1 + wanted]
    leaves = [x.to(backend.device).requires_grad_(i == wanted) for i, x in enumerate((value, *rest))]
    ops.deformable_attention(leaves[0], shapes, *leaves[1:]).sum().backward()
    assert_same(leaves[wanted].grad.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_results_also_under_autocast(backend, dtype):
    value, shapes, *rest = inputs(dtype=dtype)
    for others in rest, [x.to(dtype) for x in rest]:
        full = ours(backend, value.float(), shapes, *(x.float() for x in others))
        expected = [x.to(like.dtype) for x, like in zip(full, (value, value, *others), strict=True)]
        with torch.autocast(backend.device.type, dtype):
            assert_same(ours(backend, value, shapes, *others), expected)


def test_results_repeat_bit_for_bit_with_any_thread_count(backend):
    arguments = inputs(batch=3, queries=30 if backend.name == "emulated" else 900, channels=32)
    threads = torch.get_num_threads()
    try:
        results = []
        for count in 1, 2, 7:
            torch.set_num_threads(count)
            results.append(ours(backend, *arguments))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:-1])


def test_an_image_gets_the_same_bits_in_any_batch(backend):
    value, shapes, locations, weights = inputs(batch=3, queries=50)
    grad = torch.randn(3, 50, 16)
    together = ours(backend, value, shapes, locations, weights, grad=grad)
    assert_same(ours(backend, value[2:], shapes, locations[2:], weights[2:], grad=grad[2:]), [x[2:] for x in together])


@pytest.mark.parametrize(("queries", "launches"), [(5, 4), (90, 5)])
def test_launch_counts_and_that_the_order_of_blocks_changes_nothing(emulator, queries, launches):
    arguments = inputs(queries=queries)
    expected = both_ways(ops.deformable_attention, *arguments)
    assert (emulator.launches, emulator.reads) == (launches, 0)
    emulator.reset(seed=5)
    assert_same(both_ways(ops.deformable_attention, *arguments), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("value", lambda x: x.flatten(2), r"value must have shape \[\*, \*, \*, \*\]"),
        ("value", torch.Tensor.long, "value must be float16, bfloat16, float32 or float64"),
        ("value", lambda x: x[:, 1:], "shapes hold 199 pixels in all, but value has 198"),
        ("value", lambda x: x[..., :1].expand(-1, -1, -1, 1 << 23), "value must have at most 1073741824 elements"),
        ("value", lambda x: x.to("meta"), "one device"),
        ("shapes", torch.tensor, r"pass shapes.tolist\(\)"),
        ("shapes", lambda x: x[0], r"shapes must be a sequence of \(height, width\) pairs"),
        ("shapes", lambda x: [(9, 17, 1), *x[1:]], r"shapes must be a sequence of \(height, width\) pairs"),
        ("shapes", lambda x: [(9.0, 17), *x[1:]], "shapes must hold integers"),
        ("shapes", lambda x: [(-9, -17), *x[1:]], "each side in shapes must be from 0"),
        ("shapes", lambda x: x * 6, "at most 16 levels"),
        ("shapes", lambda x: x[:2], r"locations must have shape \[2, \*, 2, 2, \*, 2\]"),
        ("locations", lambda x: x[:1], "locations must have shape"),
        ("locations", torch.Tensor.long, "locations must be float32, got int64"),
        ("weights", lambda x: x.flatten(3), r"weights must have shape \[2, 19, 2, 3, 3\]"),
    ],
)
def test_a_wrong_argument_is_named(name, change, message):
    arguments = dict(zip(("value", "shapes", "locations", "weights"), inputs(), strict=True))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        ops.deformable_attention(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_opcheck(device):
    value, _, *rest = inputs([(3, 4), (2, 1)], queries=3)
    value, *rest = (x.to(device) for x in (value, *rest))
    sides, grad = [3, 4, 2, 1], torch.randn(2, 3, 16, device=device)
    for wants_value in True, False:
        torch.library.opcheck(torch.ops.fastdet.deformable_attention_backward, (grad, value, sides, *rest, wants_value))
    leaves = [x.requires_grad_() for x in rest]
    torch.library.opcheck(torch.ops.fastdet.deformable_attention, (value.requires_grad_(), sides, *leaves))


class OnMaps(torch.nn.Module):
    """Takes the levels' shapes from its maps, as a model does."""

    def forward(self, maps, locations, weights):
        value = torch.cat([x.flatten(1, 2) for x in maps], 1)
        return ops.deformable_attention(value, [x.shape[1:3] for x in maps], locations, weights)


def as_maps(value, shapes):
    levels = value.split([height * width for height, width in shapes], 1)
    return [x.unflatten(1, shape).contiguous() for x, shape in zip(levels, shapes, strict=True)]


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_one_graph_serves_every_size_with_its_gradients(tool):
    first, second = inputs([(9, 17), (5, 7)]), inputs([(12, 6), (4, 11)], queries=23)
    torch.compiler.reset()
    if tool == "compile":
        graph = torch.compile(OnMaps(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        free = torch.export.Dim.DYNAMIC
        sizes = ([{1: free, 2: free}] * 2, {1: free}, {1: free})
        graph = torch.export.export(OnMaps(), (as_maps(*first[:2]), *first[2:]), dynamic_shapes=sizes).module()
        assert "fastdet.deformable_attention" in graph.code
    with torch._dynamo.config.patch(error_on_recompile=True):
        for arguments in first, second:
            found = both_ways(lambda value, shapes, *rest: graph(as_maps(value, shapes), *rest), *arguments)
            assert_same(found, both_ways(ops.deformable_attention, *arguments))


def test_shapes_follow_from_shapes_alone():
    value, shapes, *rest = inputs()
    assert ops.deformable_attention(value.to("meta"), shapes, *(x.to("meta") for x in rest)).shape == (2, 19, 16)
    with FakeTensorMode() as mode:
        leaves = [mode.from_tensor(x).requires_grad_() for x in (value, *rest)]
        ops.deformable_attention(leaves[0], shapes, *leaves[1:]).sum().backward()
    assert [x.grad.shape for x in leaves] == [x.shape for x in (value, *rest)]


@pytest.mark.parametrize(
    "name",
    [
        "attend_kernel<float, 4>",
        "differentiate_kernel<float, 4>",
        "value_gradient_kernel<float, 4>",
    ],
)
def test_machine_code_reads_16_bytes_at_a_time_and_its_only_atomic_sets_bits(name):
    kernels = disassembly(90, "deformable_attention")
    (code,) = (code for full_name, code in kernels.items() if name in full_name)
    assert re.search(r"LDG\S*\.128", code)
    assert all(".OR" in atomic for atomic in re.findall(r"\b(?:ATOM[GS]?|REDG?)\.\S+", code))
