import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference
from tests.ops.rotated import BAD_BOXES

LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def random_rois(count, images=2):
    """On a map of about 10 pixels at scale 0.5. Some reach past its edges."""
    boxes = torch.rand(count, 5) * torch.tensor([24, 24, 16, 16, 14]) - torch.tensor([2, 2, 0, 0, 7])
    return torch.cat([torch.randint(images, (count, 1)), boxes], 1)


def both_ways(function, device, features, rois, *options):
    features = features.detach().to(device).requires_grad_()
    pooled = function(features, rois.to(device), *options)
    grad = (torch.arange(pooled.numel()) % 17 / 8 - 1).view(pooled.shape)
    (gradient,) = torch.autograd.grad(pooled, features, torch.empty_like(pooled).copy_(grad))
    return pooled.detach().cpu(), gradient.cpu()


def assert_as_reference(backend, features, rois, *options, tolerance=2e-5):
    found = both_ways(ops.roi_align_rotated, backend.device, features, rois, *options)
    expected = both_ways(reference.roi_align_rotated, "cpu", features.double(), rois, *options)
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == features.dtype
        scale = float(other.nan_to_num().abs().max()) if other.numel() else 0
        assert_close(one.double(), other, rtol=0, atol=tolerance * scale, equal_nan=True)
    return found


@layouts
@pytest.mark.parametrize(
    ("channels", "count", "bins", "ratio", "aligned"),
    [
        (1, 40, 3, 2, True),
        (5, 6, (9, 8), 0, True),
        (72, 5, (2, 5), -1, False),
        (264, 2, 4, 1, True),
        (16, 3, 1, 11, False),
        (4, 12, (5, 7), 3, True),  # bins that straddle the patches of samples in backward
    ],
)
def test_both_passes_agree_with_the_reference(backend, layout, channels, count, bins, ratio, aligned):
    features = torch.randn(2, channels, 9, 11).contiguous(memory_format=layout)
    for result in assert_as_reference(backend, features, random_rois(count), bins, 0.5, ratio, aligned):
        assert result.is_contiguous(memory_format=layout)


@layouts
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3), (torch.float64, 1e-12)]
)
def test_other_dtypes(backend, layout, dtype, tolerance):
    features = torch.randn(1, 24, 9, 7).to(dtype).contiguous(memory_format=layout)
    assert_as_reference(backend, features, random_rois(5, 1), 5, 0.5, 2, tolerance=tolerance)


def test_more_rois_than_a_warp_lists_at_once(backend):
    rois = F.pad(random_rois(6, 1), (0, 0, 1021, 0), value=-1)
    assert_as_reference(backend, torch.randn(1, 1, 5, 5), rois, 1, 0.25, 2)


@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (0, False)])
def test_an_upright_box_is_pooled_as_by_roi_align(backend, ratio, aligned):
    features, rois = torch.randn(2, 3, 9, 11), random_rois(8) + torch.tensor([0, 0, 0, 2, 2, 0])
    rois[:, 5] = 0
    upright = torch.cat([rois[:, :1], rois[:, 1:3] - rois[:, 3:5] / 2, rois[:, 1:3] + rois[:, 3:5] / 2], 1)
    options = (3, 4), 0.5, ratio, aligned
    found = both_ways(ops.roi_align_rotated, backend.device, features, rois, *options)
    assert_close(found, both_ways(reference.roi_align, "cpu", features, upright, *options), rtol=0, atol=2e-5)


def test_the_angle_turns_x_towards_y(backend):
    features = torch.randn(1, 1, 4, 6, device=backend.device)
    boxes = torch.tensor([[3, 2, 4, 6, math.pi / 2]], device=backend.device)
    assert_close(ops.roi_align_rotated(features, [boxes], (6, 4), 1, 1), features.rot90(1, (2, 3)))


@pytest.mark.parametrize("ratio", [0, 2])
def test_flat_inverted_distant_and_huge_boxes(backend, ratio):
    boxes = [[4, 4, 0, 5, 1], [4, 4, 0, 0, 1], [4, 4, -6, 5, 2], [900, 4, 5, 5, 1], [4, 4, 300, 200, 0.7]]
    assert_as_reference(backend, torch.randn(1, 2, 9, 9), F.pad(torch.tensor(boxes), (1, 0)), 3, 1, ratio)
    giant = torch.tensor([[0, 4, 4, 4e6, 4e6, 0.3]])  # with every sample visited, this would take days
    pooled, gradient = both_ways(ops.roi_align_rotated, backend.device, torch.ones(1, 1, 9, 9), giant, 1)
    assert float(pooled) == pytest.approx(100 / 16e12, rel=0.1)
    assert float(gradient.sum()) == pytest.approx(-float(pooled), rel=1e-4)


def test_a_bad_row_changes_no_other(backend):
    features, good = torch.randn(2, 4, 9, 11), random_rois(5)
    strays = torch.tensor([[index, 5, 5, 9, 9, 1] for index in (2, -2, math.nan, -1)])
    rois = torch.cat([good, F.pad(BAD_BOXES, (1, 0)), strays])
    pooled, gradient = assert_as_reference(backend, features, rois, 3, 0.5, 2)
    assert pooled[5:-1].isnan().all()
    assert (pooled[-1] == 0).all()
    assert_close(
        (pooled[:5], gradient),
        both_ways(ops.roi_align_rotated, backend.device, features, good, 3, 0.5, 2),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(("shape", "count"), [((2, 3, 4, 4), 0), ((2, 0, 4, 4), 2), ((2, 3, 0, 4), 2)])
def test_empty_input(backend, shape, count):
    assert_as_reference(backend, torch.randn(shape), random_rois(count), 2)


def test_any_strides(backend):
    assert_as_reference(backend, torch.randn(2, 9, 12, 11).transpose(1, 2)[:, 1::2, :, 1:], random_rois(4), 2, 0.5)


def test_the_gradient_repeats_bit_for_bit(emulator):
    arguments, results = ("cpu", torch.randn(1, 40, 6, 6), random_rois(20, 1), 3, 0.25), []
    for seed in range(2):
        emulator.reset(seed)
        results.append(both_ways(ops.roi_align_rotated, *arguments))
    assert_close(*results, rtol=0, atol=0)
    assert (emulator.launches, emulator.reads) == (6, 0)


def test_the_gradient_does_not_depend_on_the_threads():
    arguments, results, threads = (
        ("cpu", torch.randn(1, 70, 6, 6), random_rois(20, 1), 3, 0.25),
        [],
        torch.get_num_threads(),
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(both_ways(ops.roi_align_rotated, *arguments))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_second_derivatives_and_registration():
    features, rois = torch.randn(2, 2, 3, 4, dtype=torch.float64, requires_grad=True), random_rois(3).double()
    assert torch.autograd.gradgradcheck(lambda x: ops.roi_align_rotated(x, rois, 2, 0.2), features)
    outcomes = torch.library.opcheck(torch.ops.fastdet.roi_align_rotated, (features, rois, 0.2, 2, 3, 2, True))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.zeros(3, 4, 4)},
        {"rois": torch.zeros(2, 5)},
        {"output_size": 0},
        {"spatial_scale": 0},
        {"sampling_ratio": 2000},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_wrong_argument_is_refused_by_name(change):
    with pytest.raises((ValueError, RuntimeError), match=f"{next(iter(change))} must"):
        ops.roi_align_rotated(
            **{"input": torch.zeros(1, 3, 4, 4), "rois": torch.zeros(2, 6), "output_size": 2} | change
        )
