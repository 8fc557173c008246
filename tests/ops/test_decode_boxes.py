import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import clip_boxes_to_image

from fastdet.ops import decode_boxes, reference
from tests.ops.boxes import FLOATS, VIEWS, assert_same, spoiled

SIZES = torch.tensor([[70, 110], [120, 90]])


def priors_of(*shape):
    corners = torch.rand(*shape, 2) * 100
    return torch.cat([corners, corners + 1 + 40 * torch.rand(*shape, 2)], -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("count", "per_image", "clip"), [(0, 0, 1), (1, 1, 0), (128, 0, 0), (129, 1, 1), (2100, 0, 1)])
def test_boxes_and_gradients_match_float64(backend, dtype, count, per_image, clip):
    rows, priors = (torch.randn(2, count, 9) * 12).to(dtype), priors_of(*[2] * per_image, count)
    grad, found = torch.randn(2, count, 4), []
    for function, device, kind in (
        (decode_boxes, backend.device, dtype),
        (reference.decode_boxes, "cpu", torch.float64),
    ):
        leaf = rows.to(device, kind).requires_grad_()
        sizes = SIZES.to(device) if clip else None
        boxes = function(leaf[..., 1:5], priors.to(device), sizes, stds=(0.1, 0.2), limit_shrink=bool(per_image))
        found.append([x.cpu().double() for x in (boxes, *torch.autograd.grad(boxes, leaf, grad.to(boxes)))])
    assert_close(found[0][0], found[1][0], rtol=1e-5, atol=1e-3)
    assert_close(found[0][1], found[1][1], rtol=1e-2 if dtype.itemsize == 2 else 1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [7, 8, 17, 64, 65])
def test_strides_change_no_bit(backend, dtype, count):
    deltas, priors = torch.randn(2, count, 4).to(backend.device, dtype), priors_of(count).to(backend.device)
    wanted = decode_boxes(deltas, priors)
    assert_close(wanted, reference.decode_boxes(deltas, priors), rtol=1e-5, atol=1e-3)
    for view in [*VIEWS, lambda x: x.mT.contiguous().mT]:
        assert_same(decode_boxes(view(deltas), priors), wanted)


def test_the_thread_count_changes_no_bit(backend):
    deltas, priors = torch.randn(3, 5003, 9).to(backend.device)[..., :4], priors_of(5003).to(backend.device)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(decode_boxes(deltas, priors))
    finally:
        torch.set_num_threads(before)
    assert_same(*found)


@pytest.mark.parametrize("limit_shrink", [False, True])
def test_bad_deltas_follow_the_reference(backend, limit_shrink):
    deltas, priors = spoiled(torch.randn(2, 300, 4), share=0.1), priors_of(300)
    boxes = decode_boxes(*(x.to(backend.device) for x in (deltas, priors, SIZES)), limit_shrink=limit_shrink).cpu()
    wanted = reference.decode_boxes(deltas, priors, SIZES, limit_shrink=limit_shrink)
    assert_close(boxes, wanted, rtol=1e-5, atol=1e-3, equal_nan=True)


def test_it_is_torchvisions_coder_and_clip(backend):
    deltas, priors = torch.randn(50, 4) * 10, priors_of(50)
    wanted = clip_boxes_to_image(BoxCoder((10, 10, 5, 5)).decode_single(deltas, priors), (70, 110))
    inputs = (x.to(backend.device) for x in (deltas[None], priors, SIZES[:1].int()))
    assert_close(decode_boxes(*inputs, stds=(0.1, 0.2), limit_shrink=False)[0].cpu(), wanted, rtol=1e-5, atol=1e-4)


def test_nan_survives_clipping_in_its_own_row(backend):
    deltas, priors = torch.zeros(2, 3, 4), priors_of(3)
    deltas[0, 0, 2], deltas[1, 1, 0], deltas[1, 2, 3] = torch.nan, torch.inf, -torch.inf
    boxes = decode_boxes(*(x.to(backend.device) for x in (deltas, priors, SIZES))).cpu()
    assert_close(boxes, reference.decode_boxes(deltas, priors, SIZES), equal_nan=True)
    assert boxes.isnan().any(-1).nonzero().tolist() == [[0, 0]]


def test_wrong_arguments_are_named():
    deltas, priors = torch.zeros(2, 3, 4), priors_of(3)
    for name, arguments in [
        ("deltas", (deltas[..., :3], priors)),
        ("deltas", (deltas.long(), priors)),
        ("priors", (deltas, priors[:2])),
        ("priors", (deltas, priors[None])),
        ("image_sizes", (deltas, priors, SIZES[:1])),
        ("image_sizes", (deltas, priors, SIZES.float())),
    ]:
        with pytest.raises(RuntimeError, match=f"decode_boxes: {name} must"):
            decode_boxes(*arguments)
    with pytest.raises(RuntimeError, match="no gradient for priors"):
        decode_boxes(deltas, priors.requires_grad_()).sum().backward()


def test_opcheck():
    deltas = torch.randn(2, 3, 4, requires_grad=True)
    torch.library.opcheck(torch.ops.fastdet.decode_boxes, (deltas, priors_of(3), SIZES, 0.1, 0.2, -4.0, 4.0))
