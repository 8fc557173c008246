import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import FLOATS, INF, NAN, assert_same, dtypes, seeds
from tests.ops.resampling import maps
from tests.ops.resampling.maps import LAYOUTS, channels_last, nchw


def check(backend, tensors, size=None, align_corners=False, **options):
    ours, oracle = (lambda x, op=library.upsample_concat: op(x, size, align_corners) for library in (ops, reference))
    return maps.check(backend, ours, oracle, tensors, **options)


@pytest.mark.multiprocessors
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(19, 19), (20, 38), (10, 33), (7, 4), (1, 1)])
def test_it_equals_interpolate_and_cat(backend, size, align_corners, layout):
    def eager(tensors):
        return torch.cat([F.interpolate(x, size, mode="bilinear", align_corners=align_corners) for x in tensors], dim=1)

    tensors = [torch.randn(2, channels, *sides) for channels, sides in [(4, (19, 19)), (8, (10, 10)), (4, (1, 3))]]
    maps.check(backend, lambda x: ops.upsample_concat(x, size, align_corners), eager, tensors, view=layout)


@pytest.mark.multiprocessors
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dtype_keeps_its_layout(backend, dtype, layout):
    tensors = [torch.randn(2, 40, 19, 19).to(dtype), torch.randn(2, 72, 10, 10).to(dtype)]
    output, _, grad = check(backend, tensors, view=layout)
    assert output.stride() == layout(output).stride() and grad.stride() == layout(grad).stride()


@pytest.mark.multiprocessors
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("sides", "size"),
    [((1, 1), (38, 38)), ((2, 3), (9, 700)), ((3, 150), (5, 301)), ((2, 21), (17, 336)), ((3, 600), (2, 7))],
    ids=["one pixel", "columns in turns", "tiles across", "narrow tiles", "shrunk"],
)
def test_any_scale_on_maps_wider_than_a_block(backend, sides, size, align_corners, layout):
    """In float64, since fp32 places a sample of a wide map too roughly to compare."""
    check(backend, [torch.randn(1, 20, *sides, dtype=torch.float64)], size, align_corners, view=layout)


sides = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33])
parts = st.tuples(st.sampled_from([0, 1, 3, 4, 7, 8, 9, 16, 24, 32, 33, 65]), sides, sides)


@given(
    seed=seeds,
    shapes=st.lists(parts, min_size=1, max_size=3),
    size=st.none() | st.tuples(sides, sides),
    align_corners=st.booleans(),
    dtype=dtypes,
    view=maps.views,
    grad_view=maps.views,
)
def test_any_size_dtype_and_strides(backend, seed, shapes, size, align_corners, dtype, view, grad_view):
    torch.manual_seed(seed)
    tensors = [torch.randn(2, *shape).to(dtype) for shape in shapes]
    check(backend, tensors, size, align_corners, view=view, grad_view=grad_view)


@pytest.mark.multiprocessors
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("sides", "size"), [((19, 19), (38, 38)), ((21, 17), (67, 50)), ((53, 19), (23, 40))])
def test_a_large_batch_gives_each_image_the_bits_that_it_gets_alone(backend, layout, sides, size):
    """A CUDA thread takes several rows only when there is work to spare."""
    images, grad = torch.randn(8, 16, *sides), torch.randn(8, 16, *size)
    batch = check(backend, [images], size, view=layout, grad=grad)
    alone = check(backend, [images[-1:]], size, view=layout, grad=grad[-1:])
    assert_same([x[-1:] for x in batch], alone)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [3, 8, 61, 128])
def test_a_part_of_the_same_size_is_copied_both_ways(backend, layout, channels):
    whole = layout(torch.randn(2, 8 + channels, 19, 23, device=backend.device))
    whole[0, 9, 4, 4] = INF
    assert_same(ops.upsample_concat([whole[:, :8], whole[:, 8:]]), whole)
    assert_same(torch.ops.fastdet.upsample_concat_backward(whole, [8, channels, 19, 23], False), [whole[:, 8:]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [10, 15, 3])
def test_an_infinite_gradient_reaches_only_the_pixels_that_have_a_weight(backend, layout, size):
    grad = torch.zeros(size * 4, size, size)
    grad[torch.arange(size * 4), torch.arange(size * 4) % size, torch.arange(size * 4) // 4] = 1
    finite, infinite = (
        torch.ops.fastdet.upsample_concat_backward(layout(x[None].to(backend.device)), [0, size * 4, 5, 5], False)[0]
        for x in (grad, grad.masked_fill(grad != 0, INF))
    )
    assert_same(infinite, finite.masked_fill(finite != 0, INF))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_tensors_than_one_launch_takes(backend, layout):
    check(backend, [torch.randn(1, 2, 2 + i % 3, 3) for i in range(35)], 5, view=layout)


@pytest.mark.parametrize("layouts", [(nchw, channels_last), (channels_last, nchw)])
def test_the_first_tensor_that_has_a_layout_gives_it(backend, layouts):
    tensors = [torch.randn(2, 8, 1, 1), *(layout(torch.randn(2, 8, 9, 9)) for layout in layouts)]
    output = ops.upsample_concat([x.to(backend.device) for x in tensors], (12, 18))
    assert output.stride() == layouts[0](output).stride()
    torch.testing.assert_close(output.cpu(), reference.upsample_concat(tensors, (12, 18)))


def test_dtypes_are_promoted_as_by_cat(backend):
    tensors = [torch.randn(1, 2, 4, 4).half(), torch.randn(1, 2, 2, 2)]
    results = maps.forward_and_backward(ops.upsample_concat, tensors, device=backend.device)
    assert [x.dtype for x in results] == [torch.float32, torch.float16, torch.float32]
    torch.testing.assert_close(results, maps.forward_and_backward(reference.upsample_concat, tensors))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_values_are_copied_exactly_and_spread_no_further_than_interpolate_does(backend, layout):
    tensors = [torch.randn(1, 8, 20, 20), torch.randn(1, 8, 10, 10)]
    tensors[0][0, 1, 3, 3], tensors[0][0, 2, 9, 9], tensors[1][0, 1, 4, 4] = NAN, INF, NAN
    output, *_ = check(backend, tensors, view=layout)
    assert_same(output[:, :8], tensors[0])
    assert output[:, 8:].isnan().sum() == 16


def test_only_tensors_that_need_a_gradient_get_one(backend):
    tensors = [torch.randn(1, 2, side, side, device=backend.device) for side in (6, 3, 2)]
    tensors[2].requires_grad_()
    ops.upsample_concat(tensors).sum().backward()
    assert tensors[0].grad is None and tensors[1].grad is None
    torch.testing.assert_close(tensors[2].grad, torch.full_like(tensors[2], 9))


@pytest.mark.parametrize(
    ("shapes", "size", "expected"),
    [
        ([(0, 2, 4, 4), (0, 3, 2, 2)], None, (0, 5, 4, 4)),
        ([(2, 0, 4, 4), (2, 0, 2, 2)], None, (2, 0, 4, 4)),
        ([(2, 2, 0, 4), (2, 3, 2, 2)], None, (2, 5, 0, 4)),
        ([(2, 8, 9, 9)], (3, 0), (2, 8, 3, 0)),
    ],
)
def test_empty_input_gives_empty_output(backend, shapes, size, expected):
    tensors = [torch.randn(shape) for shape in shapes]
    for library, device in (ops, backend.device), (reference, "cpu"):
        output, *grads = maps.forward_and_backward(
            lambda x, op=library.upsample_concat: op(x, size), tensors, device=device
        )
        assert output.shape == expected
        assert_same(grads, [torch.zeros(shape) for shape in shapes])


MAP = torch.zeros(2, 3, 4, 4)
BAD_TENSORS = [[], MAP, [MAP[0]], [MAP, MAP[0]], [MAP, MAP[:1]], [MAP.long()], [MAP, MAP.int()], [MAP, MAP[:, :, :0]]]
BAD_SLICES = [[0, 3, 2], [1, 3, 2, 2], [-1, 1, 2, 2], [0, -1, 2, 2], [0, 1, -2, 2], [2**62, 1, 2, 2], [0, 1, 2, 2**31]]
DIRECT = {"tensors": [MAP], "height": 5, "width": 5, "align_corners": False}
BACKWARD = {"grad": MAP, "slices": [1, 2, 2, 2], "align_corners": False}


@pytest.mark.parametrize(
    ("op", "valid", "name", "wrong", "message"),
    [
        (ops.upsample_concat, {"tensors": [MAP]}, "tensors", BAD_TENSORS, "tensors"),
        (ops.upsample_concat, {"tensors": [MAP]}, "size", [-1, (1, 2, 3), (2, 2**31), 2.5], "size"),
        (torch.ops.fastdet.upsample_concat, DIRECT, "tensors", [*BAD_TENSORS[1:], [MAP, MAP.half()]], "tensors"),
        (torch.ops.fastdet.upsample_concat, DIRECT, "height", [-1, 2**40], "height"),
        (torch.ops.fastdet.upsample_concat_backward, BACKWARD, "grad", [MAP[0], MAP.long()], "grad"),
        (torch.ops.fastdet.upsample_concat_backward, BACKWARD, "slices", BAD_SLICES, "slices"),
    ],
)
def test_a_wrong_argument_is_named(backend, op, valid, name, wrong, message):
    maps.call_on(backend, op, valid)
    for value in wrong:
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            maps.call_on(backend, op, {**valid, name: value})
