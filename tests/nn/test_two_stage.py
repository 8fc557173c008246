"""The RPN, the cascade's heads and the necks, each against its plain definition."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision import ops as tv

from fastdet.nn.boxes import Targets, take_rows
from fastdet.nn.cascade import STAGES, CascadeHead
from fastdet.nn.necks import HRFPN
from fastdet.nn.priors import anchor_shapes
from fastdet.nn.rpn import RegionProposalNetwork

STRIDES = (4, 8, 16, 32, 64)
SIZES = torch.tensor([[60, 90]])
TARGETS = Targets.pad([{"boxes": torch.tensor([[9.0, 7, 41, 38], [50, 20, 67, 55]]), "labels": torch.tensor([1, 0])}])


def pyramid(images=1):
    return [torch.randn(images, 8, 64 // stride, 96 // stride, requires_grad=True) for stride in STRIDES]


@pytest.fixture
def rpn():
    network = RegionProposalNetwork(8, anchor_shapes((16, 32, 64, 128, 256), (0.5, 1, 2)), STRIDES)
    network.predictor.weight.data *= 3
    return network


def test_predictions_at_chosen_anchors_equal_the_dense_ones_with_their_gradients(rpn):
    levels = pyramid(2)
    dense = torch.cat(rpn(levels), 1)
    indices = torch.stack([torch.randperm(dense.shape[1]) for _ in range(2)])
    results = [
        (rows, torch.autograd.grad(rows.square().mean(), [*levels, *rpn.parameters()]))
        for rows in (rpn.predict_at(levels, indices), take_rows(dense, indices))
    ]
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_proposals_are_the_best_of_each_level_after_nms_within_it(rpn):
    levels, pieces = pyramid(), []
    for level, (rows, anchors) in enumerate(zip(rpn(levels), rpn.anchors(levels), strict=True)):
        best = rows[0, :, 4].argsort(descending=True)[:40]
        boxes = tv.clip_boxes_to_image(rpn.coder.decode(rows[0, best, :4], anchors[best]), (60, 90))
        pieces.append((boxes, rows[0, best, 4], torch.full_like(best, level)))
    boxes, scores, groups = (torch.cat(column) for column in zip(*pieces, strict=True))
    large = tv.remove_small_boxes(boxes, 1e-9)
    wanted = boxes[large][tv.batched_nms(boxes[large], scores[large], groups[large], 0.7)[:40]]
    found, valid = rpn.propose(levels, SIZES, 40)
    assert_close(found[valid], wanted)


def test_the_rpn_loss_over_all_anchors_inside_the_image(rpn):
    levels = pyramid()
    anchors, rows = torch.cat(rpn.anchors(levels)), torch.cat(rpn(levels), 1)[0]
    inside = (anchors[:, :2] >= 0).all(1) & (anchors[:, 2] < 90) & (anchors[:, 3] < 60)
    anchors, rows = anchors[inside], rows[inside]
    ious = tv.box_iou(TARGETS.boxes[0], anchors)
    best, owner = ious.max(0)
    positive = (best >= 0.7) | (ious == ious.amax(1, keepdim=True)).any(0)
    counted = positive | (best < 0.3)
    wanted = rpn.coder.encode(TARGETS.boxes[0, owner[positive]], anchors[positive])
    expected = {
        "rpn_class": F.binary_cross_entropy_with_logits(rows[counted, 4], positive[counted].float()),
        "rpn_box": F.smooth_l1_loss(rows[positive, :4], wanted, beta=1 / 9, reduction="sum") / counted.sum(),
    }
    assert_close(rpn.loss(levels, TARGETS, SIZES, samples=5000), expected)


@pytest.mark.parametrize("ciou_weight", [10.0, None])
def test_each_stage_trains_on_the_true_boxes_and_the_refined_proposals(ciou_weight):
    head, levels, truth = CascadeHead(8, 16, 2, STRIDES[:4]), pyramid(), TARGETS.boxes[0]
    boxes = (truth.repeat(8, 1) + 3 * torch.randn(16, 4)).clamp(min=0)
    found = head.loss(levels, boxes[None], torch.arange(16)[None] < 12, TARGETS, SIZES, 1000, ciou_weight)
    boxes = boxes[:12]
    for number, (stage, layers) in enumerate(zip(STAGES, head.stages, strict=True), 1):
        boxes = torch.cat([truth, boxes])
        deltas, logits = layers(tv.roi_align(levels[0], [boxes], 7, 1 / 4, aligned=True))
        best, owner = tv.box_iou(truth, boxes).max(0)
        positive, refined = best >= stage.iou, stage.coder.decode(deltas, boxes)
        if ciou_weight:
            box = ciou_weight * tv.complete_box_iou_loss(refined[positive], truth[owner][positive], "sum")
        else:
            box = F.smooth_l1_loss(deltas[positive], stage.coder.encode(truth[owner], boxes)[positive], reduction="sum")
        classes = (TARGETS.labels[0, owner] + 1) * positive
        assert_close(found[f"stage{number}_class"], stage.weight * F.cross_entropy(logits, classes))
        assert_close(found[f"stage{number}_box"], stage.weight * box / len(boxes))
        boxes = tv.clip_boxes_to_image(refined[2:].detach(), (60, 90))


def test_hrnets_neck_equals_upsampling_first():
    neck = HRFPN((4, 8, 16, 32), 8)
    neck.reduce.bias.data.normal_()
    maps = [torch.randn(1, 4 << i, 16 >> i, 24 >> i) for i in range(4)]
    joined = neck.reduce(torch.cat([F.interpolate(x, (16, 24), mode="bilinear") for x in maps], 1))
    wanted = [conv(F.avg_pool2d(joined, 2**i)) for i, conv in enumerate(neck.outputs)]
    assert_close(neck(maps), wanted, atol=1e-4, rtol=1e-4)
