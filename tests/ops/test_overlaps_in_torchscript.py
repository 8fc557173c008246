"""The overlaps and the losses inside scripted and traced callers."""

import pytest
import torch
from torch import Tensor, nn

from fastdet import ops
from tests.ops.boxes import assert_same, clustered_boxes
from tests.ops.test_torchscript import reloaded
from tests.torchscript import needs_torchscript

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")]


class Compare(nn.Module):
    def forward(self, boxes: Tensor, truth: Tensor, labels: Tensor):
        logits = boxes / 50 - 3
        return (
            ops.box_iou(boxes, truth),
            ops.box_iou(boxes, truth[0], fmt="cxcywh"),
            ops.generalized_box_iou(boxes[0], truth),
            ops.distance_box_iou(boxes, truth.long()),
            ops.complete_box_iou(boxes, truth, eps=0.5),
            ops.generalized_box_iou_loss(boxes, truth),
            ops.distance_box_iou_loss(boxes, truth[0], "sum"),
            ops.complete_box_iou_loss(boxes, truth, reduction="mean", weight=labels > 1),
            ops.sigmoid_focal_loss(logits, truth > 100),
            ops.sigmoid_focal_loss(logits.half(), labels, -1.0, 1.0, "mean", weight=labels / 4),
        )


def inputs(count):
    return clustered_boxes(2, count).requires_grad_(), clustered_boxes(2, count), torch.randint(5, (2, count))


@pytest.mark.parametrize("how", ["script", "trace"])
def test_results_and_gradients_survive_saving(how):
    model = Compare()
    saved = reloaded(torch.jit.script(model) if how == "script" else torch.jit.trace(model, inputs(5)))
    for count in (8, 0, 1, 9):
        arguments = inputs(count)
        for found, expected in zip(saved(*arguments), model(*arguments), strict=True):
            assert_same(found, expected)
            assert_same(
                *(torch.autograd.grad(each.sum(), arguments[0], retain_graph=True) for each in (found, expected))
            )


def test_a_scripted_loss_follows_autocast():
    loss, logits = torch.jit.script(ops.sigmoid_focal_loss), torch.randn(5).bfloat16()
    assert loss(logits, logits > 0).dtype == torch.bfloat16
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert loss(logits, logits > 0).dtype == torch.float32
