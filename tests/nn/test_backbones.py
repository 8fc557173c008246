from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from fastdet.nn.backbones import VGG16, HRNet, ResNet


@pytest.mark.parametrize(
    ("kind", "name", "options"), [(ResNet, "resnet50", {}), (HRNet, "hrnet_w18", {"feature_location": ""})]
)
def test_a_backbone_equals_timms_under_the_same_keys(kind, name, options):
    ours = kind(name).eval()
    for layer in ours.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.8, 1.5)
    with torch.device("meta"):
        theirs = timm.create_model(name, features_only=True, out_indices=(1, 2, 3, 4), **options).eval()
    theirs.load_state_dict(ours.state_dict(), assign=True)
    x = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        maps = ours([x.contiguous(memory_format=torch.channels_last)])
        assert_close(maps, theirs(x), atol=1e-3, rtol=1e-3)
    assert tuple(m.shape[1] for m in maps) == ours.channels
    assert all(m.is_contiguous(memory_format=torch.channels_last) and m.abs().max() < 100 for m in maps)


def test_vgg_takes_the_classifiers_weights_and_keeps_the_sums_of_the_subsampled_ones(monkeypatch):
    def constant(value, *shape):
        return SimpleNamespace(weight=torch.tensor(value).expand(shape), bias=torch.arange(float(shape[0])))

    features = [layer for layer in VGG16().modules() if isinstance(layer, nn.Conv2d)][:13]
    dense = SimpleNamespace(fc1=constant(1.0, 4096, 512, 7, 7), fc2=constant(2.0, 4096, 4096, 1, 1))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: SimpleNamespace(features=features, pre_logits=dense))
    ours = VGG16(pretrained=True)
    assert ours.stage5[5].weight.equal(features[-1].weight)
    assert_close(ours.stage6[1].weight[0].sum().item(), 512.0 * 49, atol=0.1, rtol=0)
    assert ours.stage6[3].weight[0].sum() == 2 * 4096
    assert ours.stage6[3].bias[:3].tolist() == [0, 4, 8]
