"""torchvision's own detectors give the same losses, gradients and detections on our ops."""

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from fastdet import ops
from tests.patching.watching import OpNames

CLASSES = 4
FEW_ROIS = {"rpn_post_nms_top_n_train": 40, "rpn_post_nms_top_n_test": 40, "box_batch_size_per_image": 32}


class Pyramid(nn.Module):
    """A small backbone with strides 4, 8, 16 and 32."""

    def __init__(self, out_channels, width=8):
        super().__init__()
        self.out_channels = out_channels
        self.stages = nn.ModuleList([nn.Conv2d(3, width, 4, 4), *(nn.Conv2d(width, width, 3, 2, 1) for _ in range(3))])

    def forward(self, x):
        maps = {}
        for level, stage in enumerate(self.stages):
            x = 2 * stage(x).tanh()
            maps[str(level)] = x
        return maps


def small_faster_rcnn():
    anchors = AnchorGenerator([[24], [48], [96], [192]], [[0.5, 1, 2]] * 4)
    return detection.FasterRCNN(Pyramid(8), CLASSES, 160, 192, rpn_anchor_generator=anchors, **FEW_ROIS)


def small_ssd():
    return detection.ssd.SSD(Pyramid([8] * 4), DefaultBoxGenerator([[2]] * 4), (96, 96), CLASSES, detections_per_img=30)


def resnet50_faster_rcnn():
    return detection.fasterrcnn_resnet50_fpn(num_classes=CLASSES, weights_backbone=None, min_size=160, **FEW_ROIS)


def vgg16_ssd():
    return detection.ssd300_vgg16(num_classes=CLASSES, weights_backbone=None, detections_per_img=30)


def run(model):
    """A training step's losses and gradients, the detections, and the names of the library ops that made them."""
    torch.manual_seed(1)
    device = next(model.parameters()).device
    images = [torch.rand(3, 160, 192).to(device), torch.rand(3, 160, 170).to(device)]
    boxes = torch.tensor([[8.3, 11.2, 47.9, 60.1], [55.4, 20.7, 166.2, 151.6]], device=device)
    targets = [{"boxes": boxes + i, "labels": torch.tensor([1, 2 + i], device=device)} for i in range(2)]
    model.zero_grad()
    with OpNames() as seen:
        with torch.no_grad():
            detections = model.eval()(images)
        state = {name: buffer.clone() for name, buffer in model.named_buffers()}
        losses = model.train()(images, targets)
        sum(losses.values()).backward()
    model.load_state_dict(state, strict=False)  # undoes the step's update of BN statistics
    grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert all(len(image["boxes"]) > 5 for image in detections)
    return (losses, grads, detections), seen.names


def swap_shared_ops(model, monkeypatch):
    """What changing the import line does."""
    monkeypatch.setattr(torchvision.ops.poolers, "roi_align", ops.roi_align)
    monkeypatch.setattr(torchvision.ops.boxes, "batched_nms", ops.batched_nms)


def matcher(force, peer):
    def match(pair):
        boxes, priors = pair
        counts = torch.tensor([len(boxes)], device=boxes.device)
        thresholds = {"positive_iou": peer.high_threshold, "negative_iou": peer.low_threshold}
        return ops.match_priors(priors, boxes[None], counts, force=force, **thresholds)[0]

    match.BELOW_LOW_THRESHOLD, match.BETWEEN_THRESHOLDS = -1, -2
    return match


def swap_everything(model, monkeypatch):
    """Also replaces the matchers and the pyramid pooler, as docs/migration.md maps them."""
    swap_shared_ops(model, monkeypatch)
    monkeypatch.setattr(torchvision.ops.boxes, "box_iou", lambda *pair: pair)  # the matcher needs no IoU matrix
    if isinstance(model, detection.ssd.SSD):
        model.proposal_matcher = matcher("bipartite", model.proposal_matcher)
        return
    model.rpn.box_similarity = torchvision.ops.boxes.box_iou
    model.rpn.proposal_matcher = matcher("best", model.rpn.proposal_matcher)
    model.roi_heads.proposal_matcher = matcher("none", model.roi_heads.proposal_matcher)
    model.roi_heads.box_roi_pool.forward = lambda features, boxes, _: ops.multiscale_roi_align(
        [features[name] for name in "0123"], boxes, 7, [4, 8, 16, 32], sampling_ratio=2, aligned=False
    )


def check(model, swap, monkeypatch, names):
    expected, peer_names = run(model)
    swap(model, monkeypatch)
    results, our_names = run(model)
    assert "torchvision::nms" in peer_names
    assert our_names == {f"fastdet::{name}" for name in ["batched_nms", *names]}
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "swap", "names"),
    [
        (small_faster_rcnn, swap_shared_ops, ["roi_align", "roi_align_backward"]),
        (small_faster_rcnn, swap_everything, ["multiscale_roi_align", "roi_align_backward", "match_priors"]),
        (small_ssd, swap_shared_ops, []),
        (small_ssd, swap_everything, ["match_priors"]),
    ],
)
def test_on_a_small_backbone(backend, monkeypatch, build, swap, names):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    check(build().to(backend.device), swap, monkeypatch, names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "names"), [(resnet50_faster_rcnn, ["roi_align", "roi_align_backward"]), (vgg16_ssd, [])]
)
def test_as_torchvision_ships_them(monkeypatch, build, names):
    check(build(), swap_shared_ops, monkeypatch, names)
