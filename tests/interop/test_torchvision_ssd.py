import pytest
import torch
from torchvision.models.detection import SSD300_VGG16_Weights

import fastdet
from fastdet.errors import FastdetError
from fastdet.interop.coco import coco_classes_by_id
from harness.checks import Tolerance, check_same_detections, unpad


@pytest.fixture(scope="module")
def loaded(torchvision_ssd):
    return fastdet.load(torchvision_ssd[1])


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_detects_what_torchvision_detects(torchvision_ssd, loaded, photograph, index):
    image = photograph(index, (300, 300))
    expected = torchvision_ssd[0]([image])
    assert len(expected[0]["scores"]) == 200
    check_same_detections(unpad(*loaded(image[None])), expected, Tolerance(score=1e-3, iou=0.999, share=0.99))


def test_every_prior_is_torchvisions(torchvision_ssd, loaded):
    maps = [torch.empty(1, 1, side, side) for side in (38, 19, 10, 5, 3, 1)]
    peer = torchvision_ssd[0].model
    expected = peer.anchor_generator(peer.transform([torch.zeros(3, 300, 300)])[0], maps)[0]
    torch.testing.assert_close(loaded.priors.value, expected, rtol=0, atol=1e-3)


def test_class_names_follow_its_numbering(loaded):
    assert loaded.class_names == list(coco_classes_by_id())
    names = ["N/A" if name.startswith("N/A") else name for name in loaded.class_names]
    assert names == SSD300_VGG16_Weights.COCO_V1.meta["categories"][1:]


def test_another_class_count_replaces_only_the_heads(loaded):
    tuned, before = loaded.with_options(num_classes=3), loaded.state_dict()
    changed = [key for key, value in tuned.state_dict().items() if not torch.equal(value, before[key])]
    assert changed and all(key.startswith("head.") for key in changed)
    assert (tuned.config.std, tuned.config.prior_sizes) == (loaded.config.std, loaded.config.prior_sizes)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("backbone.features.2.bias", None, "it has no backbone.features.2.bias"),
        ("head.regression_head.module_list.1.bias", torch.zeros(16), r"has shape \[16\], where \[24\]"),
        ("backbone.extra.5.0.weight", torch.zeros(1), "no place, such as backbone.extra.5.0.weight"),
    ],
)
def test_a_changed_architecture_is_refused(torchvision_ssd, tmp_path, key, value, message):
    weights = {name: torch.zeros(()).expand(x.shape) for name, x in torchvision_ssd[0].model.state_dict().items()}
    torch.save(weights | {key: value}, tmp_path / "a.pth")
    with pytest.raises(FastdetError, match=rf"a\.pth as torchvision's ssd300_vgg16: .*{message}"):
        fastdet.load(tmp_path / "a.pth")
