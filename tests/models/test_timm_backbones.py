import pytest
import torch
from torch import nn

import fastdet
from fastdet import models
from fastdet.errors import FastdetError
from tests.models import small

CASCADE = "cascade-rcnn-r50"


@pytest.mark.parametrize(
    "backbone", ["resnet10t", "mobilenetv3_small_050", "convnext_atto", "swin_tiny_patch4_window7_224"]
)
def test_it_trains_all_that_is_not_frozen_and_comes_back_from_its_checkpoint(backbone, tmp_path):
    model = small.create(CASCADE, backbone=backbone, frozen_stages=1, frozen_bn=False)
    batch, weights = small.batch_for(model, 2), list(model.backbone.parameters())
    boxes = [{"boxes": torch.tensor([[8.0, 6, 50, 44]]), "labels": torch.tensor([2])}] * 2
    sum(model(batch, targets=boxes).values()).backward()
    assert [weight.grad is not None for weight in weights] == [weight.requires_grad for weight in weights]
    assert not weights[0].requires_grad and sum(weight.requires_grad for weight in weights) > len(weights) / 2
    norms = [layer for layer in model.backbone.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert all(norm.training for norm in norms if norm.weight.requires_grad) and not any(n.training for n in norms[:1])

    models.save_model(model, tmp_path / "a.safetensors")
    loaded = fastdet.load(tmp_path / "a.safetensors")
    assert loaded.config.backbone == backbone
    small.assert_same_detections(loaded.optimize()(batch), model.eval()(batch))


def test_it_brings_its_own_statistics_unless_others_are_given():
    assert models.configure(CASCADE, backbone="tf_mobilenetv3_small_075").mean == (0.5, 0.5, 0.5)
    assert models.configure(CASCADE, backbone="tf_mobilenetv3_small_075", mean=(0, 0, 0)).mean == (0, 0, 0)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet", "name of a timm model"),
        ("hf-hub:timm/resnet18.a1_in1k", "name of a timm model"),
        ("resnet18.nothing", "nothing"),
        ("vit_tiny_patch16_224", "strides"),
        ("inception_v3", "strides"),
    ],
)
def test_one_that_does_not_fit_is_refused(backbone, message):
    with pytest.raises(FastdetError, match=message), torch.device("meta"):
        models.create(CASCADE, backbone=backbone)
