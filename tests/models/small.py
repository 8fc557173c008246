"""Detectors and batches that are small enough to test often."""

import functools
from unittest import mock

import torch
from torch import nn

from fastdet import models
from fastdet.models import Targets
from fastdet.nn import backbones

FAMILIES = ["afe-ssd300", "rmfe-ssd300", "hr-cascade-rcnn-w18"]
CASCADE = {
    "short_side": 64,
    "long_side": 128,
    "neck_channels": 16,
    "head_channels": 32,
    "train_proposals": 24,
    "test_proposals": 12,
    "roi_samples": 16,
    "rpn_samples": 32,
    "border_anchors": True,
}


def create(name, **options):
    """Three classes. A cascade gets narrow heads, and W18 becomes timm's HRNet with fewer blocks."""
    with mock.patch.dict(backbones._IMAGENET_WEIGHTS, hrnet_w18="hrnet_w18_small"):
        return models.create(name, **{"num_classes": 3, **(CASCADE if "cascade" in name else {}), **options})


@functools.cache
def shared(name):
    """An eval-mode model with varied statistics and scores, as after training. Tests must not change it."""
    torch.manual_seed(0)
    model = create(name, max_detections=20).eval()
    for key, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.8, 1.5)
            nn.init.normal_(layer.bias, 0, 0.1)
        elif "predictor" in key and hasattr(layer, "weight"):
            layer.weight.data *= 3
    return model


def batch_for(model, images=1):
    return torch.rand(images, 3, *model.input_size(48, 72), generator=torch.Generator().manual_seed(1))


def targets_for(counts):
    boxes = torch.tensor([[8.0, 6, 50, 44], [40, 20, 90, 60]])
    return Targets.pad([{"boxes": boxes[:count], "labels": torch.tensor([2, 0])[:count]} for count in counts])


def assert_same_detections(found, wanted, atol=1e-2):
    """Scores agree rank by rank. Near ties may swap, so each box only has to be somewhere in the other result."""
    assert found.counts.tolist() == wanted.counts.tolist()
    assert wanted.counts.min() > 1
    torch.testing.assert_close(found.scores.cpu(), wanted.scores.cpu(), atol=1e-4, rtol=1e-3)
    rows = [torch.cat([x.boxes, x.labels[..., None]], -1).cpu() for x in (found, wanted)]
    assert torch.cdist(rows[0][:, :-1], rows[1], p=torch.inf).amin(-1).max() < atol
