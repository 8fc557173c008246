"""The drop-in functions inside scripted and traced callers."""

import inspect
import io

import pytest
import torch
from torch import Tensor, nn

from fastdet import ops
from tests.ops.boxes import assert_same, clustered_boxes
from tests.torchscript import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


class Suppress(nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor, classes: Tensor):
        return (
            ops.nms(boxes, scores, 0.5),
            ops.batched_nms(boxes, scores, classes, iou_threshold=0.5),
            ops.soft_nms(boxes, scores),
            ops.soft_nms(boxes, scores, 0.4, method="gaussian", offset=1, idxs=classes, max_output=9),
        )


class Pool(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.pool = ops.RoIAlign(size, 0.1, 2, aligned=True)

    def forward(self, features: Tensor, rois: Tensor):
        return (
            self.pool(features, rois),
            self.pool(features, [rois[:3, 1:], rois[3:, 1:]]),
            ops.roi_align(features, rois, 3),
            ops.roi_align(features, [rois[:, 1:]], (1, 2), spatial_scale=0.05, aligned=True),
        )


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def candidates(count, dtype=torch.int64):
    return clustered_boxes(count), torch.rand(count), torch.randint(-1, 2, (count,)).to(dtype)


def regions(count):
    rois = torch.cat([torch.randint(2, (count, 1)), clustered_boxes(count)], dim=1)
    return torch.randn(2, 3, 30, 30, requires_grad=True), rois


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_suppression_survives_saving(how, dtype):
    model = Suppress()
    saved = reloaded(torch.jit.script(model) if how == "script" else torch.jit.trace(model, candidates(20, dtype)))
    for count in (50, 0, 1, 70):  # TorchScript optimises from the third call on
        inputs = candidates(count, dtype)
        assert_same(saved(*inputs), model(*inputs))


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("size", [2, (2, 3), [3, 2]], ids=str)
def test_roi_align_and_its_gradient_survive_saving(how, size):
    model = Pool(size)
    saved = reloaded(torch.jit.script(model) if how == "script" else torch.jit.trace(model, regions(5)))
    for count in (8, 0, 1, 9):
        features, rois = regions(count)
        for found, expected in zip(saved(features, rois), model(features, rois), strict=True):
            grad = torch.randn_like(expected)
            assert_same(found, expected)
            assert_same(torch.autograd.grad(found, features, grad), torch.autograd.grad(expected, features, grad))


@needs_torchscript
def test_a_scripted_function_names_a_wrong_argument():
    with pytest.raises(torch.jit.Error, match="method must be one of"):
        torch.jit.script(ops.soft_nms)(*candidates(3)[:2], method="hard")
    with pytest.raises(torch.jit.Error, match=r"each tensor in boxes must have shape \[K, 4\], got \[2, 5\]"):
        torch.jit.script(ops.roi_align)(torch.zeros(1, 1, 4, 4), [torch.zeros(2, 5)], 2)


def test_a_script_form_has_its_functions_parameters_and_defaults():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    functions = [each for name in ops.__all__ if hasattr(each := getattr(ops, name), "__prepare_scriptable__")]
    assert ops.roi_align in functions
    for function in functions:
        assert parameters(function.__prepare_scriptable__()) == parameters(function)


@pytest.mark.parametrize("shape", [(0,), (0, 4)])
def test_batched_nms_needs_nothing_beside_no_boxes(shape):
    assert_same(ops.batched_nms(torch.empty(shape), None, None, None), torch.empty(0, dtype=torch.int64))
