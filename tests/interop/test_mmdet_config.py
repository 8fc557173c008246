from unittest import mock

import pytest
import torch

from fastdet import models
from fastdet.errors import FastdetError
from fastdet.interop.mmdet_config import class_names, model_options, read_settings

# As the first 2.x versions stored it: each file's path and text, the base first.
CONCATENATED = """/home/someone/my configs/_base_/cascade.py
model = dict(
    backbone=dict(type='ResNet', style='pytorch'),
    rpn_head=dict(anchor_scales=[8], loss_bbox=dict(beta=1.0 / 9.0)))
test_cfg = dict(rcnn=dict(score_thr=0.05, nms=dict(type='nms', iou_thr=0.5), max_per_img=100))
data = dict(test=dict(pipeline=test_pipeline))
/home/someone/my configs/hrnet.py
_base_ = './_base_/cascade.py'
model = dict(backbone=dict(_delete_=True, type='HRNet'))
test_cfg = dict(rcnn=dict(max_per_img=50))
"""


def options_of(text):
    return model_options(read_settings({"config": text}))


def test_later_files_refine_earlier_ones():
    assert options_of(CONCATENATED) == {"nms": "hard", "score_threshold": 0.05, "nms_iou": 0.5, "max_detections": 50}


def test_a_users_own_settings_carry_over():
    assert options_of(
        "model = dict(rpn_head=dict(anchor_generator=dict(scales=[4], ratios=[1.0, 3.0])),\n"
        "    data_preprocessor=dict(mean=[0, 51, 255], std=[255, 255, 255], bgr_to_rgb=False),\n"
        "    test_cfg=dict(rcnn=dict(nms=dict(type='soft_nms', iou_threshold=0.4))))\n"
        "test_pipeline = [dict(type='Resize', scale=(1333, 800))]\n"
        "test_dataloader = dict(dataset=dict(pipeline=[dict(type='Load'), dict(type='Resize', scale=(640, 480))]))"
    ) == {
        "anchor_sizes": [16, 32, 64, 128, 256],
        "anchor_ratios": (1.0, 3.0),
        "mean": [1, 0.2, 0],
        "std": [1, 1, 1],
        "nms": "linear",
        "nms_iou": 0.4,
        "short_side": 480,
        "long_side": 640,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONCATENATED + "model = dict(backbone=dict(style='caffe'))", "style='caffe'"),
        ("model = dict(rpn_head=dict(anchor_generator=dict(type='LegacyAnchorGenerator')))", "Legacy"),
        ("model = dict(rpn_head=dict(anchor_generator=dict(scales=[4, 8])))", "2 scales"),
        ("model = dict(roi_head=dict(bbox_head=[dict(bbox_coder=dict(target_stds=[1, 1, 1, 1]))]))", "target_stds"),
        ("model = dict(roi_head=dict(bbox_roi_extractor=dict(roi_layer=dict(aligned=False))))", "aligned=False"),
        ("test_cfg = dict(rpn=dict(min_bbox_size=4))", "min_bbox_size=4"),
        ("test_cfg = dict(rpn=dict(nms_pre=-1))", "nms_pre"),
        ("test_cfg = dict(rcnn=dict(nms=dict(type='nms', class_agnostic=True)))", "class_agnostic=True"),
        ("test_cfg = dict(rcnn=dict(score_thr=0.01, nms=dict(type='soft_nms', min_score=0.1)))", "min_score=0.1"),
        ("test_cfg = dict(rcnn=dict(max_per_img=3 * 100))", "computes test_cfg.rcnn.max_per_img"),
        ("model = dict(backbone=dict(", "not Python"),
    ],
)
def test_settings_that_would_give_wrong_boxes_are_refused(text, message):
    with pytest.raises(FastdetError, match=message):
        options_of(text)


def test_the_configuration_is_never_run(tmp_path):
    assert options_of(f"model = dict(x=open({str(tmp_path / 'ran')!r}, 'w'))") == {"nms": "hard"}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "rpn",
    [
        "dict(nms_pre=300, max_per_img=50, nms=dict(iou_threshold=0.6))",
        "{'nms_pre': 300, 'max_num': 50, 'nms_thr': 0.6}",
    ],
)
def test_the_settings_of_proposals_and_soft_nms_carry_over(rpn):
    rcnn = "dict(nms=dict(type='soft_nms', method='gaussian', sigma=0.3, min_score=0.05))"
    assert options_of(f"model = dict(test_cfg=dict(rpn={rpn}, rcnn={rcnn}))") == {
        "level_proposals": 300,
        "test_proposals": 50,
        "proposal_iou": 0.6,
        "nms": "gaussian",
        "nms_sigma": 0.3,
        "nms_min_score": 0.05,
    }


@pytest.mark.parametrize(
    "option", [{"level_proposals": 2}, {"proposal_iou": 0.1}, {"nms_sigma": 0.05}, {"nms_min_score": 0.02}], ids=str
)
def test_each_of_them_changes_the_detections(cascade, option):
    batch = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    before = cascade(batch).scores
    with mock.patch.object(cascade, "config", cascade.config.updated(option)):
        assert not torch.equal(cascade(batch).scores, before)


@pytest.fixture(scope="module")
def cascade():
    torch.manual_seed(0)
    small = {"neck_channels": 8, "head_channels": 8, "test_proposals": 100}
    return models.create("cascade-rcnn-r50", 1, nms="gaussian", score_threshold=0.02, **small).eval()


@pytest.mark.parametrize(
    ("meta", "count", "expected"),
    [
        ({"CLASSES": ("cat", "dog")}, 2, ["cat", "dog"]),
        ({"dataset_meta": {"classes": ["cat"], "palette": None}}, 3, ["cat", "1", "2"]),
        ({"dataset_meta": {"classes": "balloon"}}, 1, ["balloon"]),
        ({"CLASSES": ("cat", "dog")}, 1, None),
        ({"CLASSES": None}, 2, None),
    ],
)
def test_class_names(meta, count, expected):
    assert class_names(meta, count) == expected
