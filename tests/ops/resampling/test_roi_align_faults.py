import pytest
import torch

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import INF, NAN, assert_same
from tests.ops.resampling import maps
from tests.ops.resampling.maps import LAYOUTS, random_rois
from tests.ops.resampling.test_roi_align import check, check_multiscale, multiscale, single


def pool_beside_good_rows(backend, pool_of, row, layout=maps.nchw):
    """The output for `row`, after checking that it changes no other row and gives no gradient, even of a NaN."""
    features, good = maps.pyramid(2, 8, 32, 32)[: 2 if pool_of is multiscale else 1], random_rois(4, 2, 8, 8)
    grad = torch.randn(4, 8, 3, 3)
    rois, nan_grad = torch.cat([torch.tensor([row]), good]), torch.cat([grad[:1] * NAN, grad])
    output, *grads = maps.forward_and_backward(pool_of(ops, rois, 3), features, nan_grad, backend.device, layout)
    assert_same(
        [output[1:], *grads], maps.forward_and_backward(pool_of(ops, good, 3), features, grad, backend.device, layout)
    )
    return output[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool_of", [single, multiscale])
@pytest.mark.parametrize("row", [[-1.0, 1, 1, 5, 5], [-1, NAN, 0, INF, 0], [0.0, 900, 900, 910, 910]])
def test_padding_and_distant_rows_are_zero(backend, pool_of, row, layout):
    assert not pool_beside_good_rows(backend, pool_of, row, layout).any()


@pytest.mark.parametrize("pool_of", [single, multiscale])
@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_non_finite_roi_gives_a_nan_row(backend, pool_of, column, value):
    row = [0.0, 1, 1, 5, 5]
    row[column] = value
    assert pool_beside_good_rows(backend, pool_of, row).isnan().all()


@pytest.mark.parametrize("pool_of", [single, multiscale])
@pytest.mark.parametrize("index", [2.0, 640.0, -2.0, -0.5, 1e30])
def test_a_batch_index_out_of_range_raises_on_cpu_and_is_nan_on_a_gpu(backend, pool_of, index):
    row = [index, 1, 1, 5, 5]
    if backend.name != "cpu":
        assert pool_beside_good_rows(backend, pool_of, row).isnan().all()
        return
    for library in ops, reference:
        with pytest.raises((RuntimeError, ValueError), match="batch index"):
            pool_of(library, torch.tensor([row]), 3)([torch.randn(2, 1, 8, 8)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_pixel_or_gradient_reaches_only_what_it_touches(backend, layout):
    input, grad = torch.randn(1, 8, 12, 12), torch.randn(6, 8, 4, 4)
    input[0, 2, 5, 5], grad[1, 3, 2, 1] = NAN, NAN
    rois = torch.cat([torch.tensor([[0.0, 1, 1, 11, 11]] * 2), random_rois(4, 1, 12, 12)])
    output, input_grad = check(backend, input, rois, 4, 1.0, 2, True, grad=grad, view=layout)
    assert 0 < output.isnan().sum() < 60 and 0 < input_grad.isnan().sum() <= 16


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_on_a_pixel_gives_its_neighbour_no_weight(backend, layout):
    input, grad = torch.full((1, 8, 12, 20), NAN), torch.randn(1, 8, 2, 2)
    input[..., 1::3, 1::3], grad[0, 1, 0, 1] = 1, NAN
    rois = torch.tensor([[0.0, 0, 0, 12, 12]])  # samples at 1, 4, 7 and 10
    output, input_grad = check(backend, input, rois, 2, 1.0, 2, True, grad=grad, view=layout)
    assert (output == 1).all() and input_grad.isnan().sum() == 4


@pytest.mark.parametrize("size", [1, 7])
def test_a_20000_pixel_roi_on_a_small_map_is_right(backend, size):
    input, rois = torch.rand(1, 1, 50, 50).double(), torch.tensor([[0, -9000.0, -9000, -9000 + 20_006, -9000 + 20_006]])
    output, _ = check(backend, input, rois, size, 1.0, -1, False)
    # Samples are one pixel apart, at -0.5, 0.5 ... 49.5, so each pixel counts once and the first and last half more.
    counts = torch.ones(50).double().index_fill(0, torch.tensor([0, 49]), 1.5)
    assert output.sum().item() * (20_006 / size) ** 2 == pytest.approx((counts @ input[0, 0] @ counts).item())


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("reach", [1e7, 1e12, 1e30, 3.4e38])
def test_time_does_not_grow_with_the_roi(backend, reach, aligned):
    rois = torch.tensor([[0, -reach, -reach, reach, reach], [0, 0, 0, reach, reach], [0, reach, -reach, 3, 3]])
    pool = single(ops, rois, 7, 2.0, -1, aligned)
    for result in maps.forward_and_backward(pool, [torch.rand(1, 2, 20, 20)], device=backend.device):
        assert result.abs().max() < 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "count"), [((2, 8, 5, 5), 0), ((2, 0, 5, 5), 3), ((2, 8, 0, 5), 3), ((2, 8, 5, 0), 3), ((0, 8, 5, 5), 0)]
)
def test_empty_input(backend, shape, count, layout):
    output, grad = check(backend, torch.randn(shape), random_rois(count, 2, 5, 5), (2, 3), view=layout)
    assert output.shape == (count, shape[1], 2, 3) and not output.any() and not grad.any()


def test_an_empty_level_and_an_empty_list(backend):
    features = [torch.randn(1, 8, 0, 8), torch.randn(1, 8, 4, 4), torch.randn(1, 8, 2, 0)]
    check_multiscale(backend, features, random_rois(20, 1, 32, 32), finest_scale=4)
    assert ops.roi_align(features[1].to(backend.device), [], 2).shape == (0, 8, 2, 2)


MAP, ROIS, GRAD = torch.zeros(2, 3, 4, 4), torch.zeros(6, 5), torch.zeros(6, 3, 2, 2)
SAMPLING = {"sampling_ratio": 2, "aligned": True}
BINS = {"height": 2, "width": 2, **SAMPLING}
VALID = {
    ops.roi_align: {"input": MAP, "boxes": ROIS, "output_size": 2},
    ops.multiscale_roi_align: {"features": [MAP, MAP], "rois": ROIS, "output_size": 2, "strides": [4, 8]},
    torch.ops.fastdet.roi_align: {"input": MAP, "boxes": ROIS, "spatial_scale": 1.0, **BINS},
    torch.ops.fastdet.multiscale_roi_align: {
        "features": [MAP, MAP],
        "rois": ROIS,
        "scales": [1, 0.5],
        "finest_scale": 56,
        **BINS,
    },
    torch.ops.fastdet.roi_align_backward: {
        "grad": GRAD,
        "rois": ROIS,
        "scales": [1],
        "batch": 2,
        "sizes": [4, 4],
        "finest_scale": 56,
        "channels_last": False,
        **SAMPLING,
    },
}
WRONG = {
    "input": [MAP[0], MAP.long(), MAP.to(torch.complex64), MAP[..., :1].expand(2, 3, 4, 2**31)],
    "boxes": [ROIS[:, :4], ROIS[0], ROIS.long(), [ROIS]],
    "rois": [ROIS[:, :4], ROIS[None], ROIS.bool()],
    "output_size": [0, (2, -1), (1, 2, 3), 2**20, 2**40],
    "spatial_scale": [0.0, -1.0, NAN, INF],
    "sampling_ratio": [1025, 2**40],
    "features": [[], MAP, [MAP, MAP[:1]], [MAP, MAP[:, :2]], [MAP, MAP[0]], [MAP[0], MAP], [MAP, MAP.long()]],
    "strides": [[4], [4, 0], [4, NAN], [4, -8]],
    "scales": [[], [1, 0], [1] * 9],
    "finest_scale": [0.0, NAN],
    "grad": [GRAD[:5], GRAD[0], GRAD.long(), GRAD[:, :, :0]],
    "batch": [-1],
    "sizes": [[4], [4, -1], [4, 2**31], [4, 4, 2, 2]],
}


@pytest.mark.parametrize("op", VALID, ids=["roi_align", "multiscale", "direct", "direct multiscale", "direct backward"])
def test_a_wrong_argument_is_named(backend, op):
    maps.call_on(backend, op, VALID[op])
    for name in VALID[op].keys() & WRONG.keys():
        for value in WRONG[name]:
            with pytest.raises((RuntimeError, ValueError, TypeError), match=name):
                maps.call_on(backend, op, {**VALID[op], name: value})


def test_a_direct_call_refuses_levels_of_two_dtypes(backend):
    op = torch.ops.fastdet.multiscale_roi_align
    with pytest.raises(RuntimeError, match=r"features\[1\] must be float32"):
        maps.call_on(backend, op, {**VALID[op], "features": [MAP, MAP.half()]})
