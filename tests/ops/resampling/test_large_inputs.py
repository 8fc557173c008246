import pytest
import torch

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import assert_same
from tests.ops.resampling import maps

HUGE = (1, 32, 8200, 8200)  # more than 2^31 elements. Pages that are never touched take no memory
FORMATS = [torch.contiguous_format, torch.channels_last]


def huge_map(memory_format):
    """A half-precision map of which only the last 20 × 20 pixels are set, those pixels, and RoIs on each."""
    huge = torch.empty(HUGE, dtype=torch.float16, memory_format=memory_format)
    assert huge.numel() > 2**31
    corner = huge[:, :, -20:, -20:].normal_().clone()
    rois = torch.tensor([[0, 2.5, 3.25, 18.5, 19.25], [0, 12, 12, 20, 20]])
    return huge, corner, rois + torch.tensor([0, 8180, 8180, 8180, 8180]), rois


@pytest.mark.parametrize("memory_format", FORMATS)
def test_reading_past_element_2_to_the_31(memory_format):
    huge, corner, far_rois, rois = huge_map(memory_format)
    assert_same(ops.roi_align(huge, far_rois, 4, 1.0, 2, True), ops.roi_align(corner, rois, 4, 1.0, 2, True))
    huge[:, :, :2, :2], huge[:, :, :2, -2:], huge[:, :, -2:, :2] = 0, 0, 0
    assert_same(ops.upsample_concat([huge], 2, align_corners=True)[..., 1, 1], corner[..., -1, -1])


@pytest.mark.parametrize("size", [2**32 - 4, 2**32 + 4])
def test_roi_align_reads_a_plane_that_spans_2_to_the_32_elements(backend, size):
    if backend.name == "cuda":
        pytest.skip("a GPU backs every page of the 8 GB")
    dense, rois = torch.randn(1, 1, 2, 4).half(), maps.random_rois(3, 1, 2, 4)
    spread = torch.empty_strided(dense.shape, (0, 0, size - 4, 1), dtype=dense.dtype).copy_(dense)
    maps.assert_near([ops.roi_align(spread, rois, 2)], [reference.roi_align(dense.double(), rois, 2)], dense.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("memory_format", FORMATS)
def test_writing_past_element_2_to_the_31(memory_format):
    huge, corner, far_rois, rois = huge_map(memory_format)
    grads = [
        torch.autograd.grad(ops.roi_align(x.requires_grad_(), boxes, 4, 1.0, 2, True).sum(), x)[0]
        for x, boxes in [(huge, far_rois), (corner, rois)]
    ]
    assert_same(grads[0][:, :, -20:, -20:], grads[1])
    assert not grads[0][:, :, :-20:100].any()
    del grads

    constant = torch.arange(32.0).view(1, 32, 1, 1).repeat(1, 1, 2, 2).half().contiguous(memory_format=memory_format)
    output = ops.upsample_concat([constant.requires_grad_()], HUGE[2:])
    assert_same(output[:, :, ::8199, ::8199], constant)
    output.detach().zero_()[:, :, -1, -1] = 1
    output.backward(output.detach())
    assert_same(constant.grad[0], torch.tensor([[0, 0], [0, 1.0]]).half().expand(32, 2, 2))


@pytest.mark.parametrize("layout", maps.LAYOUTS)
def test_ten_thousand_rois(layout):
    input, rois = torch.randn(2, 8, 50, 84), maps.random_rois(100, 2, 50, 84)
    output, grad = maps.forward_and_backward(
        lambda x: ops.roi_align(x[0], rois.repeat(100, 1), 7, 1.0, 2), [input], torch.ones(10_000, 8, 7, 7), view=layout
    )
    once = maps.forward_and_backward(
        lambda x: reference.roi_align(x[0], rois, 7, 1.0, 2), [input], torch.ones(100, 8, 7, 7)
    )
    torch.testing.assert_close([output, grad], [once[0].repeat(100, 1, 1, 1), 100 * once[1]], rtol=1e-3, atol=1e-5)
