import math

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert

from fastdet import ops
from fastdet.ops import reference
from tests.ops.rotated import BAD_BOXES, EMPTY_BOXES, clustered, hard_pairs, shapely_iou, textbook_probiou
from tests.torchscript import needs_torchscript

kinds = pytest.mark.parametrize("kind", ["polygon", "probiou"])


def overlaps(backend, first, second, **options):
    return ops.box_iou_rotated(first.to(backend.device), second.to(backend.device), **options).cpu()


def with_gradients(function, *lists):
    leaves = [boxes.clone().requires_grad_() for boxes in lists]
    result = function(*leaves)
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
    return result.detach(), *torch.autograd.grad(result, leaves, weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-7)])
def test_polygons_agree_with_shapely(backend, dtype, tolerance):
    for name, (first, second) in hard_pairs().items():
        expected = shapely_iou(first, second)
        for pair in ((first.to(dtype), second.to(dtype)), (second.to(dtype), first.to(dtype))):
            for found in (overlaps(backend, *pair, aligned=True), overlaps(backend, *pair).diagonal()):
                assert (found - expected).abs().max() < tolerance, name


def test_equal_boxes_give_one_and_separate_boxes_zero(backend):
    boxes = clustered(150)
    found = overlaps(backend, boxes, boxes)
    assert (found.diagonal() == 1).all()
    assert torch.equal(found == 0, shapely_iou(*torch.broadcast_tensors(boxes[:, None], boxes)) == 0)


def test_the_angle_turns_x_towards_y(backend):
    stick, spots = torch.tensor([[0, 0, 20, 2, math.pi / 4]]), torch.tensor([[5.0, 5, 1, 1, 0], [5, -5, 1, 1, 0]])
    assert_close(overlaps(backend, stick, spots), torch.tensor([[1 / 40, 0]]))


@kinds
@pytest.mark.multiprocessors
@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (1, 1), (1, 40), (33, 1), (129, 17), (31, 530)])
def test_fp32_has_the_bits_of_the_reference(backend, kind, rows, columns):
    first, second = clustered(2, rows + columns).split([rows, columns], 1)
    assert torch.equal(overlaps(backend, first, second, kind=kind), reference.box_iou_rotated(first, second, kind=kind))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-10)])
@pytest.mark.parametrize(("rows", "columns", "aligned"), [(70, 19, False), (1, 35, False), (150, 150, True)])
def test_probiou_and_its_gradient_agree_with_the_textbook(backend, dtype, tolerance, rows, columns, aligned):
    first, second = clustered(2, rows + columns, spread=40, dtype=dtype).split([rows, columns], 1)
    second[0, 0, 2] *= -1
    options = {"kind": "probiou", "aligned": aligned, "eps": 0, "added_variance": 0.25}
    found = with_gradients(lambda *pair: overlaps(backend, *pair, **options), first, second)
    views = (lambda a, b: (a, b)) if aligned else (lambda a, b: (a[:, :, None], b[:, None]))
    expected = with_gradients(lambda *pair: textbook_probiou(*views(*pair), 0.25), first, second)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other.to(dtype), rtol=0, atol=tolerance * float(other.abs().max()))


def test_the_gradient_follows_eps_and_repeats(backend):
    first, second = (clustered(60, spread=20, dtype=torch.float64) * torch.tensor([0.02] * 4 + [1])).chunk(2)
    second[0] = first[0]
    options = {"kind": "probiou", "eps": 1e-6}
    found, again = (with_gradients(lambda *pair: overlaps(backend, *pair, **options), first, second) for _ in range(2))
    assert_close(found, with_gradients(lambda *pair: reference.box_iou_rotated(*pair, **options), first, second))
    assert_close(found, again, rtol=0, atol=0)


@kinds
def test_a_bad_or_empty_box_changes_no_other_row(backend, kind):
    good = clustered(40, spread=10)
    boxes = torch.cat([good, EMPTY_BOXES, BAD_BOXES])
    expected = torch.full((len(boxes),) * 2, math.nan)
    expected[:45, :45] = 0
    expected[:40, :40] = overlaps(backend, good, good, kind=kind)
    for found in (overlaps(backend, boxes, boxes, kind=kind), reference.box_iou_rotated(boxes, boxes, kind=kind)):
        assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_bad_or_empty_box_changes_no_other_gradient(backend):
    first, second = clustered(40, spread=10).chunk(2)

    def gradients(others):
        leaves = first.clone().requires_grad_(), others.clone().requires_grad_()
        result = overlaps(backend, *leaves, kind="probiou")
        return torch.autograd.grad(result, leaves, torch.ones_like(result))

    found, expected = gradients(torch.cat([second, EMPTY_BOXES, BAD_BOXES])), gradients(second)
    assert torch.equal(found[0], expected[0])
    assert torch.equal(found[1][:20], expected[1])
    assert (found[1][20:25] == 0).all()
    assert found[1][25:].isnan().all()


@kinds
def test_extreme_sizes_stay_between_zero_and_one(backend, kind):
    boxes = torch.randn(200, 5) * 10 ** (torch.rand(200, 5) * 38 - 30)
    found = overlaps(backend, boxes, boxes, kind=kind)
    assert ((found >= 0) & (found <= 1)).all()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_loss_ignores_pairs_of_weight_zero(backend, reduction):
    first, second = clustered(80, spread=20).chunk(2)
    weight = torch.rand(40) * (torch.arange(40) >= 6)
    first[:6] = BAD_BOXES

    def loss(*pair):
        return ops.probiou_loss(
            *(x.to(backend.device) for x in pair), reduction, weight=weight.to(backend.device)
        ).cpu()

    expected = with_gradients(lambda *pair: reference.probiou_loss(*pair, reduction, weight=weight), first, second)
    assert_close(with_gradients(loss, first, second), expected)
    assert_close(ops.probiou_loss(first[6:], second[0]), 1 - textbook_probiou(first[6:], second[0]).float())


@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_box_iou_takes_torchvisions_formats(fmt):
    boxes = clustered(30, spread=30, dtype=torch.float64)
    theirs = box_convert(boxes * boxes.new_tensor([1, 1, 1, 1, -180 / math.pi]), "cxcywhr", fmt)
    for box_iou in (ops.box_iou, reference.box_iou):
        assert_close(box_iou(theirs, theirs[None, :7], fmt), ops.box_iou_rotated(boxes, boxes[None, :7]))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_scripted_box_iou_takes_them_too():
    boxes = clustered(9, spread=30)
    assert torch.equal(torch.jit.script(ops.box_iou)(boxes, boxes, "xywhr"), ops.box_iou(boxes, boxes, "xywhr"))


def test_other_dtypes_and_strides_are_converted(backend):
    boxes = clustered(20, spread=30)
    first, second = boxes.half().T.contiguous().T, boxes.long()[::2]
    with torch.autocast(backend.device.type):
        assert torch.equal(overlaps(backend, first, second), overlaps(backend, first.float(), second.float()))


def test_missing_derivatives_are_errors():
    boxes = clustered(4).requires_grad_()
    with pytest.raises(RuntimeError, match="polygons has no gradient"):
        ops.box_iou_rotated(boxes, boxes).sum().backward()
    (gradient,) = torch.autograd.grad(ops.probiou_loss(boxes, boxes + 1, "sum"), boxes, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "circle"}, "kind must be one of"),
        ({"boxes1": torch.zeros(5)}, "boxes1 must have shape"),
        ({"boxes2": torch.zeros(3, 4)}, "boxes2 must have shape"),
        ({"boxes2": torch.zeros(3, 4), "aligned": True}, "boxes2 must have shape"),
        ({"boxes2": torch.zeros(4, 5), "aligned": True}, "boxes2 must have shape"),
        ({"boxes2": torch.zeros(3, 5, device="meta")}, "boxes2 on meta"),
        ({"eps": -1}, "eps must be"),
        ({"added_variance": math.nan}, "added_variance must be"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.box_iou_rotated(**{"boxes1": torch.zeros(3, 5), "boxes2": torch.zeros(3, 5)} | change)


def test_the_op_is_registered_for_torchs_compilers():
    lists = clustered(2, 5).requires_grad_(), clustered(2, 3).requires_grad_()
    assert set(torch.library.opcheck(torch.ops.fastdet.box_iou_rotated, (*lists, 1, 1e-7, 0.0)).values()) == {"SUCCESS"}


def test_launch_counts(emulator):
    first, second = clustered(2, 50).requires_grad_(), clustered(2, 50)
    ops.box_iou_rotated(first, second)
    assert emulator.launches == 2
    ops.probiou_loss(first, second, "sum").backward()
    assert (emulator.launches, emulator.reads) == (4, 0)
