"""The tests marked `needs_mmdet` compare with the real MMDetection, and are skipped where it is not installed."""

import pytest
import timm
import torch

import fastdet
from baselines.shipped import MMDET_CONFIGS, MmdetCascade
from fastdet.errors import FastdetError
from fastdet.interop.coco import COCO_CLASSES
from harness.checks import Tolerance, check_same_detections, unpad
from tests.interop.peers import needs_mmdet

WIDER = ("hr-cascade-rcnn-w32", "hr-cascade-rcnn-w40")


@pytest.fixture(scope="module")
def narrow_w18():
    """A state dict with MMDetection's names, for a neck of 8 channels, heads of 16, and 2 classes."""
    backbone = timm.create_model("hrnet_w18", features_only=True, feature_location="", out_indices=(1, 2, 3, 4))
    layers = {
        "neck.reduction_conv.conv": (8, 270, 1, 1),
        **{f"neck.fpn_convs.{level}.conv": (8, 8, 3, 3) for level in range(5)},
        "rpn_head.rpn_conv": (8, 8, 3, 3),
        "rpn_head.rpn_cls": (3, 8, 1, 1),
        "rpn_head.rpn_reg": (12, 8, 1, 1),
    }
    head = {"shared_fcs.0": (16, 8 * 49), "shared_fcs.1": (16, 16), "fc_cls": (3, 16), "fc_reg": (4, 16)}
    layers |= {f"roi_head.bbox_head.{stage}.{name}": shape for stage in range(3) for name, shape in head.items()}
    weights = {f"backbone.{key}": value for key, value in backbone.state_dict().items()}
    for name, shape in layers.items():
        weights |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    return weights


def test_loads_the_published_format_without_mmcv(narrow_w18, tmp_path):
    meta = {"mmdet_version": "1.0rc1+ab1234", "CLASSES": ("cat", "dog"), "config": "model = dict()", "epoch": 20}
    torch.save({"meta": meta, "state_dict": narrow_w18}, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    model = fastdet.load(tmp_path / "a.pth")
    assert (model.name, model.class_names, model.config.nms) == ("hr-cascade-rcnn-w18", ["cat", "dog"], "hard")
    stage, theirs = model.head.stages[2], "roi_head.bbox_head.2"
    expected = torch.cat([narrow_w18[f"{theirs}.fc_reg.bias"], narrow_w18[f"{theirs}.fc_cls.bias"][[2, 0, 1]]])
    assert torch.equal(stage.predictor.bias, expected)
    pooled = torch.randn(8, 7, 7)
    torch.testing.assert_close(
        stage.fc1.weight @ pooled.permute(1, 2, 0).flatten(),
        narrow_w18[f"{theirs}.shared_fcs.0.weight"] @ pooled.flatten(),
        rtol=0,
        atol=1e-3,
    )


def test_a_faster_rcnn_is_not_taken_for_a_cascade(tmp_path):
    torch.save({"state_dict": {"roi_head.bbox_head.fc_cls.weight": torch.zeros(3, 16)}}, tmp_path / "a.pth")
    with pytest.raises(FastdetError, match="not a detector that fastdet knows"):
        fastdet.load(tmp_path / "a.pth")


def compare(peer, path, images):
    peer.save(path)
    model = fastdet.load(path)
    for image in images:
        expected = peer([image])
        assert len(expected[0]["scores"]) == model.config.max_detections
        check_same_detections(unpad(*model(image[None])), expected, Tolerance(score=1e-3, iou=0.995, share=0.99))
    return model


@needs_mmdet
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in WIDER else name for name in MMDET_CONFIGS]
)
def test_detects_what_mmdetection_detects(name, photograph, tmp_path):
    images = [photograph(0, (200, 301)), photograph(1, (288, 224))]  # the first needs padding
    model = compare(MmdetCascade(name, images[0]), tmp_path / "a.pth", images)
    assert (model.name, model.class_names) == (name, list(COCO_CLASSES))
    assert (model.config.short_side, model.config.long_side) == (800, 1333)


@needs_mmdet
def test_follows_a_users_own_configuration(photograph, tmp_path):
    overrides = {
        "model.data_preprocessor.bgr_to_rgb": False,
        "model.data_preprocessor.mean": [90, 110, 140],
        "model.rpn_head.anchor_generator.scales": [5],
        "model.rpn_head.anchor_generator.ratios": [0.4, 1.5],
        "model.test_cfg.rpn.nms_pre": 300,
        "model.test_cfg.rpn.max_per_img": 300,
        "model.test_cfg.rcnn.nms": {"type": "soft_nms", "iou_threshold": 0.4},
        "model.test_cfg.rcnn.max_per_img": 150,
    }
    image = photograph(2, (160, 224))
    compare(MmdetCascade("hr-cascade-rcnn-w18", image, 900, overrides), tmp_path / "a.pth", [image])


@needs_mmdet
def test_reads_a_checkpoint_saved_during_training(narrow_w18, tmp_path):
    from mmengine import MessageHub
    from mmengine.runner import save_checkpoint

    hub = MessageHub.get_instance("training")
    hub.update_scalar("train/loss", 0.5)
    meta = {"dataset_meta": {"classes": ("cat", "dog")}}
    save_checkpoint({"meta": meta, "state_dict": narrow_w18, "message_hub": hub.state_dict()}, str(tmp_path / "a.pth"))
    assert fastdet.load(tmp_path / "a.pth").class_names == ["cat", "dog"]
