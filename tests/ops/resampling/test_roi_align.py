import inspect

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import FLOATS, assert_same, clustered_boxes, dtypes, seeds, spoiled
from tests.ops.resampling import maps
from tests.ops.resampling.maps import LAYOUTS, STRIDES, channels_last, nchw, pyramid, random_rois


def single(library, rois, *args, **kwargs):
    return lambda x: library.roi_align(x[0], rois.to(x[0].device), *args, **kwargs)


def multiscale(library, rois, size=7, **kwargs):
    return lambda x: library.multiscale_roi_align(x, rois.to(x[0].device), size, STRIDES[: len(x)], **kwargs)


def check(backend, input, rois, *args, **options):
    return maps.check(backend, single(ops, rois, *args), single(reference, rois, *args), [input], **options)


def check_multiscale(backend, features, rois, *, view=nchw, **kwargs):
    return maps.check(
        backend, multiscale(ops, rois, **kwargs), multiscale(reference, rois, **kwargs), features, view=view
    )


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 0, 1, 2, 9])
def test_kernel_and_reference_match_torchvision(backend, ratio, aligned):
    input, rois = torch.randn(2, 3, 13, 18).double(), random_rois(30, 2, 52, 72).double()
    arguments = (rois, (3, 4), 0.25, ratio, aligned)
    results = maps.check(backend, single(ops, *arguments), single(torchvision.ops, *arguments), [input])
    maps.assert_near(results, maps.forward_and_backward(single(reference, *arguments), [input]), torch.float64)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dtype_keeps_its_layout(backend, dtype, layout):
    output, grad = check(
        backend, torch.randn(2, 72, 9, 11).to(dtype), random_rois(9, 2, 9, 11), 7, 1.0, 2, True, view=layout
    )
    assert output.stride() == layout(output).stride() and grad.stride() == layout(grad).stride()


@given(
    seed=seeds,
    channels=st.sampled_from([1, 3, 4, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 136, 264]),
    map_size=st.tuples(*[st.sampled_from([1, 2, 7, 8, 9, 17])] * 2),
    size=st.tuples(*[st.sampled_from([1, 2, 7, 8, 9])] * 2),
    count=st.sampled_from([1, 2, 8, 9, 16, 17, 33]),
    ratio=st.integers(0, 3),
    aligned=st.booleans(),
    dtype=dtypes,
    view=maps.views,
    grad_view=maps.views,
)
def test_any_size_dtype_and_strides(
    backend, seed, channels, map_size, size, count, ratio, aligned, dtype, view, grad_view
):
    torch.manual_seed(seed)
    input, rois = torch.randn(2, channels, *map_size).to(dtype), random_rois(count, 2, *map_size)
    precision = torch.promote_types(dtype, torch.float32)  # a sample's side of the border depends on it
    check(backend, input, rois, size, 1.0, ratio, aligned, view=view, grad_view=grad_view, oracle_dtype=precision)


@given(seed=seeds, ratio=st.integers(0, 2), aligned=st.booleans(), layout=st.sampled_from(LAYOUTS))
def test_ties_inverted_and_non_finite_rois_follow_the_reference(backend, seed, ratio, aligned, layout):
    torch.manual_seed(seed)
    corners = spoiled(torch.randint(-4, 24, (24, 4)) / 2, share=0.05)
    rois = torch.cat([torch.randint(-1, 2, (24, 1)), corners], dim=1)
    check(backend, torch.randn(2, 8, 7, 9), rois, (2, 4), 1.0, ratio, aligned, view=layout, oracle_dtype=torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "count", "size", "ratio"),
    [
        pytest.param((1, 8, 6, 7), 1030, 2, 1, id="more RoIs on a tile than one list holds"),
        pytest.param((67, 4, 3, 3), 150, 2, 2, id="more images than masks"),
        pytest.param((1, 8, 9, 9), 2, (130, 127), 1, id="more bins than threads"),
        pytest.param((1, 5, 9, 12), 3, (16, 17), 2, id="one column of bins past a window"),
        pytest.param((1, 20, 6, 92), 4, 7, 0, id="more lines than shared memory holds"),
        pytest.param((1, 4, 3, 600), 12, (1, 16), 16, id="one line wider than shared memory"),
        pytest.param((1, 8, 9, 9), 3, (2, 65), 2, id="a row of bins wider than a tile"),
        pytest.param((1, 8, 60, 60), 1, 2, 1, id="too few reads to transpose the map"),
    ],
)
def test_sizes_past_each_buffer(backend, layout, shape, count, size, ratio):
    check(backend, torch.randn(shape), random_rois(count, shape[0], *shape[2:]), size, 1.0, ratio, True, view=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_taps_than_the_table_holds(backend, layout):
    rois = torch.tensor([[0, 0.3, 0.4, right, 1.9] for right in [*range(51, 60), 149.2]])  # it has room for 56
    check(backend, torch.randn(1, 8, 2, 150), rois, (15, 1), 1.0, 0, True, view=layout)


@pytest.mark.parametrize("width", [500, 504, 508, 512, 516])
def test_a_line_about_as_wide_as_shared_memory(backend, width):
    rois = torch.tensor([[0, 2.6, 0.2, width + 2.1, 1.7]])
    check(backend, torch.randn(1, 5, 2, 520), rois, (1, 16), 1.0, 0, True)


@pytest.mark.multiprocessors
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [5, 6, 10, 11, 15, 16, 31, 32, 63, 64, 90])
def test_rois_that_crowd_one_object(backend, layout, count):
    rois = torch.tensor([0, 13, 2, 19, 7]) + torch.nn.functional.pad(torch.rand(count, 4), (1, 0))
    channels = 132 if count in (16, 32, 64) else 8  # every share of two blocks' channels
    check(backend, torch.randn(1, channels, 9, 35), rois, 3, 1.0, 0, True, view=layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("multiprocessors", [3, 132])
def test_a_crowd_that_blocks_split_gives_the_same_bits_in_any_order(emulator, multiprocessors, dtype):
    """At 3 SMs the two tiles ask for more slots than there are, so neither is split."""
    rois = torch.tensor([0, 13, 0, 19, 2]) + torch.nn.functional.pad(torch.rand(70, 4), (1, 0))
    input, grad = channels_last(torch.randn(1, 8, 4, 32).to(dtype)).requires_grad_(), torch.randn(70, 8, 2, 2).to(dtype)
    rois = rois.to(torch.promote_types(dtype, torch.float32))
    with emulator.multiprocessors(multiprocessors):
        output = ops.roi_align(input, rois, 2, 1.0, 2, True)
        found = [torch.autograd.grad(output, input, grad, retain_graph=True)[0] for _ in range(3)]
    assert_same(found[1:], found[:2])
    exact = input.detach().double().requires_grad_()
    reference.roi_align(exact, rois.double(), 2, 1.0, 2, True).backward(grad.double())
    tolerance = max(torch.finfo(dtype).eps, 1e-5 if dtype == torch.float32 else 1e-12)
    torch.testing.assert_close(found[0].double(), exact.grad, rtol=tolerance, atol=tolerance)


def test_a_crowd_that_is_spread_thinly_over_many_rows(backend):
    rois = random_rois(3200, 2, 4, 9)
    rois[:100, 0] = rois[1100:2200, 0] = rois[torch.arange(3200) % 40 > 0, 0] = -1
    check(backend, torch.randn(2, 4, 4, 9), rois, 1, 1.0, 1, True, view=channels_last)


@pytest.mark.multiprocessors
def test_more_shares_of_crowded_tiles_than_blocks(backend):
    rois = torch.tensor([0, 0, 0, 31, 11]) + torch.nn.functional.pad(torch.rand(64, 4), (1, 0))
    check(backend, torch.randn(1, 128, 12, 32), rois, 1, 1.0, 0, True, view=channels_last)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [19, 20])
def test_nchw_rows_with_and_without_packs_of_pixels(backend, dtype, width):
    check(backend, torch.randn(2, 19, 9, width).to(dtype), random_rois(6, 2, 9, width), 7, 1.0, 0, True)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("channels", [33, 48, 65, 79, 96])
def test_nchw_blocks_of_channels_on_a_map_that_is_read_seldom_or_often(backend, channels, count):
    check(backend, torch.randn(1, channels, 12, 17), random_rois(count, 1, 12, 17), 7, 1.0, 2, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("channels", "size"), [(128, 7), (67, (9, 11)), (3, 32), (3, 33)])
def test_a_large_nchw_output_has_the_bits_of_channels_last_on_the_cpu(dtype, channels, size):
    input = torch.randn(2, channels, 12, 17).to(dtype)
    row_bytes = ops.roi_align(input, random_rois(1, 2, 12, 17), size).nbytes
    rois = random_rois((17 << 20) // row_bytes, 2, 12, 17)  # enough for non-temporal stores
    rois[::9, 0] = -1
    assert_same(ops.roi_align(input, rois, size, 1.0, 2), ops.roi_align(channels_last(input), rois, size, 1.0, 2))


@pytest.mark.multiprocessors
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ratio", [0, 2])
def test_multiscale_matches_the_reference(backend, layout, ratio):
    rois = random_rois(40, 2, 60, 90)
    rois[::7, 0] = -1
    _, *grads = check_multiscale(
        backend, pyramid(2, 8, 60, 90), rois, sampling_ratio=ratio, finest_scale=7, view=layout
    )
    assert all(grad.any() for grad in grads)


def test_multiscale_matches_torchvision(backend):
    features, boxes = pyramid(2, 2, 128, 128), [random_rois(20, 1, 128, 128)[:, 1:] for _ in range(2)]
    peer = torchvision.ops.MultiScaleRoIAlign(list("abcd"), 3, 2, canonical_scale=48)

    def theirs(x):
        return peer(dict(zip("abcd", x, strict=True)), [image.double() for image in boxes], [(128, 128)] * 2)

    def ours(x):
        rois = [image.to(backend.device) for image in boxes]
        return ops.multiscale_roi_align(x, rois, 3, STRIDES, sampling_ratio=2, aligned=False, finest_scale=12)

    maps.check(backend, ours, theirs, features)


def test_the_level_changes_where_the_size_doubles(backend):
    sides = torch.tensor([0, 55, 111.99, 112, 223.99, 224, 447.99, 448, 600])
    rois = torch.nn.functional.pad(sides[:, None].expand(-1, 2), (3, 0))
    features = [torch.full((1, 1, 640 // stride, 640 // stride), float(level)) for level, stride in enumerate(STRIDES)]
    for library, device in (ops, backend.device), (reference, "cpu"):
        output = multiscale(library, rois, 1, sampling_ratio=1)([x.to(device) for x in features])
        assert output.flatten().tolist() == pytest.approx([0, 0, 0, 1, 1, 2, 2, 3, 3])


def test_strides_do_not_depend_on_an_earlier_image(backend):
    for height, width in (20, 640), (96, 64):
        check_multiscale(
            backend, pyramid(1, 2, height, width), random_rois(12, 1, height, width), size=2, finest_scale=9
        )


def test_levels_may_differ_in_dtype_and_layout(backend):
    fine, coarse = (x.to(backend.device) for x in pyramid(1, 8, 32, 32)[:2])
    pool = multiscale(ops, random_rois(12, 1, 32, 32), finest_scale=6)
    output = pool([channels_last(fine.half()), coarse])
    assert output.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(output, pool([fine.half().float(), coarse]))


@pytest.mark.parametrize(("aligned", "expected"), [(False, 6.0), (True, 5.5)])
def test_the_pixel_convention(backend, aligned, expected):
    ramp = torch.arange(12.0, device=backend.device).expand(1, 1, 12, 12)
    assert single(ops, torch.tensor([[0.0, 4, 4, 8, 8]]), 1, 1.0, 2, aligned)([ramp]).item() == expected


def test_rois_stay_fp32_beside_half_features(backend):
    stripes = (torch.arange(4096) % 2).half().expand(1, 1, 2, 4096)
    rois = torch.tensor([[0, 4000.25, 0, 4001.25, 1]])  # fp16 would round this to 4000 and 4002
    assert single(ops, rois, 1, 1.0, 1)([stripes.to(backend.device)]).item() == 0.75


def test_a_list_of_half_precision_boxes_keeps_exact_batch_indices(backend):
    input = torch.arange(300.0, device=backend.device).view(300, 1, 1, 1)
    boxes = [torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16, device=backend.device)] * 300
    assert_same(ops.roi_align(input, boxes, 1), input)


def test_the_module_and_every_argument_form_of_torchvision(backend):
    input, boxes = torch.randn(3, 2, 10, 10), [clustered_boxes(count, extent=20) / 4 for count in (3, 0, 2)]
    for size in 3, (2, 3), [2, 3], torch.Size([2, 3]):
        options = {"output_size": size, "spatial_scale": 0.5, "sampling_ratio": 2, "aligned": True}
        ours, theirs = ops.RoIAlign(**options), torchvision.ops.RoIAlign(**options)
        output = ours(input=input.to(backend.device), rois=tuple(image.to(backend.device) for image in boxes))
        torch.testing.assert_close(output.cpu(), theirs(input, boxes))
        assert repr(ours) == repr(theirs)


def test_the_module_can_be_traced_with_fx():
    module, input, rois = ops.RoIAlign(2, 1.0, 2), torch.randn(1, 2, 6, 6), random_rois(3, 1, 6, 6)
    assert_same(torch.fx.symbolic_trace(module)(input, rois), module(input, rois))


@pytest.mark.parametrize("name", ["roi_align", "RoIAlign"])
def test_the_signature_is_torchvisions(name):
    def parameters(library):
        return [(p.name, p.default, p.kind) for p in inspect.signature(getattr(library, name)).parameters.values()]

    assert parameters(ops) == parameters(torchvision.ops)
