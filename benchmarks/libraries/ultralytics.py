"""Ultralytics' suppression, alone and after YOLO11n, and YOLO's training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision  # noqa: F401  # with it imported, Ultralytics takes its faster NMS
from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression

from harness.case import Setting
from harness.checks import check_same_indices
from harness.inputs import (
    clustered_rotated_boxes,
    distinct_scores,
    generated_image,
    generated_ssd_outputs,
    object_boxes,
)
from harness.weights import rescale_layers
from libraries import (
    COUNTED_IMAGES,
    OBJECTS,
    Forward,
    Load,
    batch_size,
    inference,
    same_detections,
    shift_to_pass,
    training_step,
)

VALIDATION = {"conf_thres": 0.001, "iou_thres": 0.7, "multi_label": True, "max_time_img": 100}
PREDICTION = {"conf_thres": 0.25, "iou_thres": 0.7}


def _same_rows(setting: Setting, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> str:
    sides = [[{"boxes": x[:, :4], "scores": x[:, 4], "labels": x[:, 5]} for x in side] for side in (ours, theirs)]
    return same_detections(setting, *sides)


def _suppression(setting: Setting) -> Load:
    boxes, scores = setting.ssd_outputs or generated_ssd_outputs()
    low, high = boxes.split(2, 2)
    prediction = torch.cat([(low + high) / 2, high - low, scores], 2).mT.contiguous().to(setting.device)
    return Load(lambda: non_max_suppression(prediction, **VALIDATION), partial(_same_rows, setting), len(boxes))


def _rotated_suppression(setting: Setting) -> Load:
    """5,000 candidates in DOTA's 15 classes. An object's boxes mostly share one."""
    boxes, classes = clustered_rotated_boxes(5000, 1024), 15
    scores = F.one_hot((boxes[:, 0] // 100).long() % classes, classes) * distinct_scores(len(boxes))[:, None]
    prediction = torch.cat([boxes[:, :4], scores, boxes[:, 4:]], 1).T[None].contiguous().to(setting.device)

    def check(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> str:
        check_same_indices(ours[0][:, 4], theirs[0][:, 4], slack=0.01)  # the scores tell the boxes apart
        return f"{len(boxes):,} candidates"

    return Load(lambda: non_max_suppression(prediction, nc=classes, rotated=True, **VALIDATION), check, 1)


@torch.no_grad()
def _whole(options: dict[str, float], candidates: int, setting: Setting) -> Load:
    batch = generated_image(640, 640)[None].to(setting.device) / 255
    model = DetectionModel("yolo11n.yaml", verbose=False).to(setting.device).eval()
    head = model.model[-1]
    classes = [branch[-1] for branch in head.cv3]
    distribution = head.dfl.conv.weight.clone()  # constants, in the form of a layer
    rescale_layers(model, lambda: model(batch), dict.fromkeys([*classes, *(branch[-1] for branch in head.cv2)], 1.0))
    head.dfl.conv.weight.copy_(distribution)
    shift = shift_to_pass(model(batch)[0][:, 4:].logit(), options["conf_thres"], candidates)
    for layer in classes:
        layer.bias += shift
    model.fuse(verbose=False)
    batch = batch.repeat(batch_size(setting, 16), 1, 1, 1)
    call = inference(setting, lambda: non_max_suppression(model(batch), **options))
    return Load(call, partial(_same_rows, setting), len(batch))


def _trainee(name: str, images: int, side: int, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    model = DetectionModel(f"{name}.yaml", verbose=False).to(device)
    model.args = get_cfg()
    low, high = object_boxes(images * OBJECTS, 1, 1).split(2, 1)
    batch = {"img": generated_image(side, side).repeat(images, 1, 1, 1) / 255, "cls": torch.randint(80, (len(low), 1))}
    batch |= {"batch_idx": torch.arange(len(low)) // OBJECTS, "bboxes": torch.cat([(low + high) / 2, high - low], 1)}
    return model.train(), {key: value.to(device, torch.float32) for key, value in batch.items()}


def _training(name: str, setting: Setting) -> Load:
    model, batch = _trainee(name, batch_size(setting, 16), 640, setting.device)
    return training_step(model, lambda: model(batch)[0].sum(), setting, len(batch["img"]))


def _forward(name: str) -> Forward:
    model, batch = _trainee(name, COUNTED_IMAGES, 64, torch.device("cpu"))
    return Forward(partial(model.init_criterion(), model(batch["img"]), batch), [])


FORWARDS = {"YOLO11n": partial(_forward, "yolo11n"), "YOLO26n": partial(_forward, "yolo26n")}
LOADS = {
    "NMS alone, confidence 0.001": _suppression,
    "Rotated NMS alone": _rotated_suppression,
    "YOLO11n and NMS, confidence 0.001": partial(_whole, VALIDATION, 3000),
    "YOLO11n and NMS, confidence 0.25": partial(_whole, PREDICTION, 60),
    "YOLO11n training step": partial(_training, "yolo11n"),
    "YOLO26n training step": partial(_training, "yolo26n"),
}
CPU_TARGETS = {"NMS alone, confidence 0.001": 50, "Rotated NMS alone": 200}  # the first for a real SSD's outputs
