"""The mmcv and MMDetection rows of docs/migration.md, against the real libraries where they are installed."""

import importlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from fastdet import ops
from tests.interop.peers import needs_mmcv, needs_mmdet
from tests.ops.boxes import clustered_boxes
from tests.ops.resampling.maps import STRIDES, forward_and_backward, pyramid, random_rois

pytestmark = needs_mmcv


@pytest.fixture
def mmcv_ops():
    return importlib.import_module("mmcv.ops")


def mmdet(module):
    with mock.patch("mmcv.__version__", "2.1.0"):  # MMDetection 3.3 refuses mmcv 2.2, but runs on it
        return importlib.import_module(f"mmdet.{module}")


def test_nms_with_every_option(mmcv_ops):
    boxes, scores = clustered_boxes(300), torch.rand(300)
    dets, expected = mmcv_ops.nms(boxes, scores, 0.5, offset=1, score_threshold=0.4, max_num=20)
    keep = ops.nms(boxes + torch.tensor([0, 0, 1, 1]), scores, 0.5)
    keep = keep[scores[keep] > 0.4][:20]
    assert_close((torch.cat([boxes, scores[:, None]], 1)[keep], keep), (dets, expected))


def test_batched_nms_hard_and_soft(mmcv_ops):
    boxes, scores, idxs = clustered_boxes(300) + 100, torch.rand(300), torch.randint(3, (300,))
    expected = mmcv_ops.batched_nms(boxes, scores, idxs, {"type": "nms", "iou_threshold": 0.5})[1]
    assert_close(ops.batched_nms(boxes, scores, idxs, 0.5), expected)
    options = {"iou_threshold": 0.4, "min_score": 0.05}
    expected = mmcv_ops.batched_nms(boxes, scores, idxs, {"type": "soft_nms", **options})
    assert_close(ops.soft_nms(boxes, scores, **options, idxs=idxs), expected, rtol=1e-4, atol=1e-4)


@needs_mmdet
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_and_the_pyramid_extractor(mmcv_ops, ratio):
    features, rois = pyramid(2, 3, 128, 160), random_rois(60, 2, 128, 160)
    layer = {"type": mmcv_ops.RoIAlign, "output_size": 3, "sampling_ratio": ratio}
    extractor = mmdet("models.roi_heads").SingleRoIExtractor(layer, 3, STRIDES, finest_scale=10)

    def theirs(x):
        return torch.cat([mmcv_ops.RoIAlign(3, 0.25, ratio)(x[0], rois), extractor(x, rois)])

    def ours(x):
        pooled = ops.multiscale_roi_align(x, rois, 3, STRIDES, sampling_ratio=ratio, finest_scale=10)
        return torch.cat([ops.RoIAlign(3, 0.25, ratio, aligned=True)(x[0], rois), pooled])

    assert_close(forward_and_backward(ours, features), forward_and_backward(theirs, features), rtol=1e-4, atol=1e-4)


@needs_mmdet
def test_multiclass_nms():
    boxes, scores = clustered_boxes(200, 3) + 100, torch.randn(200, 4).softmax(1)
    config = {"type": "nms", "iou_threshold": 0.5}
    dets, labels = mmdet("models.layers").multiclass_nms(boxes.flatten(1), scores, 0.05, config, 30)
    padded = ops.multiclass_nms(
        boxes[None], scores[None, :, :-1], score_threshold=0.05, iou_threshold=0.5, max_detections=30
    )
    assert_close([values[0] for values in padded[:3]], [dets[:, :4], dets[:, 4], labels])


@needs_mmdet
@pytest.mark.parametrize("force", ["none", "best"])
def test_max_iou_assigner(force):
    boxes, priors = clustered_boxes(520).split([20, 500])
    overlaps = mmdet("structures.bbox").bbox_overlaps(boxes, priors)
    assigner = mmdet("models.task_modules").MaxIoUAssigner(
        0.7, 0.3, 0.3, match_low_quality=force == "best", iou_calculator={"type": "mmdet.BboxOverlaps2D"}
    )
    expected = assigner.assign_wrt_overlaps(overlaps, torch.zeros(20).long()).gt_inds - 1
    options = {"positive_iou": 0.7, "negative_iou": 0.3, "force": force, "min_iou": 0.3}
    assert_close(ops.match_priors(priors, boxes[None], torch.tensor([20]), **options)[0], expected)


@needs_mmdet
def test_ciou_agrees_above_an_iou_of_one_half():
    target, weight = clustered_boxes(50), torch.rand(50)
    predicted = target + torch.rand(50, 4)
    expected = mmdet("models.losses").CIoULoss()(predicted, target, weight)
    assert_close(ops.complete_box_iou_loss(predicted, target, "mean", weight=weight), expected)


@needs_mmdet
def test_class_agnostic_multiclass_nms():
    boxes, scores = clustered_boxes(200, 3), torch.rand(200, 4)
    config = {"type": "nms", "iou_threshold": 0.5, "class_agnostic": True}
    dets, expected = mmdet("models.layers").multiclass_nms(boxes.flatten(1), scores, 0.3, config, 20)
    options = {"score_threshold": 0.3, "iou_threshold": 0.5, "max_detections": 20, "class_agnostic": True}
    found, best, labels, _ = ops.multiclass_nms(boxes[None], scores[None, :, :-1], **options)
    assert_close((found[0], best[0], labels[0]), (dets[:, :4], dets[:, 4], expected))


@needs_mmdet
def test_overlaps_and_their_losses():
    a, b = clustered_boxes(2, 40)
    overlaps, losses, weight = mmdet("structures.bbox").bbox_overlaps, mmdet("models.losses"), torch.rand(40)
    assert_close(ops.box_iou(a, b), overlaps(a, b))
    assert_close(ops.generalized_box_iou(a, b), overlaps(a, b, mode="giou"))
    assert_close(1 - ops.generalized_box_iou_loss(a, b), overlaps(a, b, mode="giou", is_aligned=True))
    assert_close(ops.generalized_box_iou_loss(a, b, "mean", weight=weight), losses.GIoULoss()(a, b, weight))
    assert_close(ops.distance_box_iou_loss(a, b, "mean", weight=weight), losses.DIoULoss()(a, b, weight))


@needs_mmdet
def test_focal_loss_on_labels():
    logits, labels, weight = torch.randn(50, 4), torch.randint(5, (50,)), torch.rand(50)
    expected = mmdet("models.losses").FocalLoss(gamma=1.5, alpha=0.3)(logits, labels, weight, avg_factor=7)
    assert_close(ops.sigmoid_focal_loss(logits, labels, 0.3, 1.5, "sum", weight=weight) / 7, expected)


def test_deformable_attention(mmcv_ops):
    value, shapes = torch.randn(2, 36, 2, 8), torch.tensor([[5, 6], [2, 3]])
    points = torch.rand(2, 9, 2, 2, 3, 2) * 1.2 - 0.1, torch.rand(2, 9, 2, 2, 3)
    expected = mmcv_ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch(value, shapes, *points)
    assert_close(ops.deformable_attention(value, shapes.tolist(), *points), expected)
