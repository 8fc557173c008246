"""A script of an MMDetection user, who has never heard of fastdet: trains, resumes and infers in the current folder."""

import json
from pathlib import Path

import mmcv
import numpy as np
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine import Config
from mmengine.runner import Runner

CONFIG = """
_base_ = "mmdet::dcn/mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py"
extractor = dict(out_channels=8)
model = dict(
    backbone=dict(stem_channels=8, base_channels=2, init_cfg=None, frozen_stages=-1, zero_init_residual=False),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    rpn_head=dict(in_channels=8, feat_channels=8),
    roi_head=dict(
        bbox_roi_extractor=extractor,
        bbox_head=dict(in_channels=8, fc_out_channels=16, num_classes=1),
        mask_roi_extractor=extractor,
        mask_head=dict(in_channels=8, conv_out_channels=8, num_classes=1),
    ),
    test_cfg=dict(rcnn=dict(max_per_img=5)),
)
load = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(96, 96))]
pipeline = [*load, dict(type="LoadAnnotations", with_mask=True), dict(type="PackDetInputs")]
dataset = dict(
    data_root=".", ann_file="truth.json", data_prefix=dict(img=""), metainfo=dict(classes=["tile"]), pipeline=pipeline
)
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dataset, num_workers=0, persistent_workers=False)
val_evaluator = test_evaluator = dict(ann_file="truth.json")
optim_wrapper = dict(paramwise_cfg=dict(dcn_offset_lr_mult=0.1))
default_hooks = dict(checkpoint=dict(save_best="auto"))
train_cfg = dict(max_epochs=1)
randomness = dict(seed=0)
work_dir = "run"
"""

mmcv.imwrite(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8), "a.png")
box = {"bbox": [8, 8, 40, 40], "area": 1600, "segmentation": [[8, 8, 48, 8, 48, 48]], "iscrowd": 0}
truth = {
    "info": {},
    "images": [{"id": index, "file_name": "a.png", "height": 64, "width": 64} for index in range(4)],
    "annotations": [{"id": index + 1, "image_id": index, "category_id": 1, **box} for index in range(4)],
    "categories": [{"id": 1, "name": "tile"}],
}
Path("truth.json").write_text(json.dumps(truth))
Path("config.py").write_text(CONFIG)

Runner.from_cfg(Config.fromfile("config.py")).train()
config = Config.fromfile("config.py")
config.merge_from_dict({"resume": True, "train_cfg.max_epochs": 2})
runner = Runner.from_cfg(config)
runner.train()

saved = [torch.load(f"run/epoch_{epoch}.pth") for epoch in (1, 2)]
found = inference_detector(init_detector("config.py", "run/epoch_2.pth", device="cpu"), "a.png").pred_instances
(inferred,) = DetInferencer(weights="run/epoch_2.pth", device="cpu", show_progress=False)("a.png")["predictions"]
report = {
    "mmcv": mmcv.__version__,
    "losses": saved[1]["message_hub"]["log_scalars"]["train/loss"].data[0].tolist(),
    "first_losses": saved[0]["message_hub"]["log_scalars"]["train/loss"].data[0].tolist(),
    "learning_rates": sorted({group["initial_lr"] for group in saved[1]["optimizer"]["param_groups"]}),
    "offsets": saved[1]["state_dict"]["backbone.layer2.0.conv2.conv_offset.weight"].abs().max().item(),
    "scores": found.scores.tolist(),
    "inferred_scores": inferred["scores"],
}
Path("report.json").write_text(json.dumps(report))
