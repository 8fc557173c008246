"""torchvision's six detectors as they ship, with random weights that act like trained ones."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.models import detection

from baselines.shipped import TorchvisionSsd
from harness.case import LAYOUTS, Setting
from harness.inputs import generated_image, object_boxes
from harness.weights import background_shift, rescale_layers
from libraries import (
    COUNTED_IMAGES,
    OBJECTS,
    Forward,
    Load,
    batch_size,
    first_draws,
    inference,
    same_detections,
    shift_to_pass,
    training_step,
)

RCNN_CANDIDATES, DENSE_CANDIDATES = 300, 3000  # scores above the model's threshold


def _outputs(model: Any, image: Tensor, heads: dict[Any, float], watched: Any) -> Tensor:
    """Rescales the model's layers on `image`, and returns all that the `watched` module then gives."""
    rescale_layers(model.eval(), lambda: model([image]), heads)
    outputs: list[Tensor] = []
    with watched.register_forward_hook(lambda _, __, output: outputs.append(output)):
        model([image])
    return torch.cat(outputs, 1)


@torch.no_grad()
def _build(name: str, image: Tensor) -> Any:
    if name == "ssd300_vgg16":
        return TorchvisionSsd(image).model.requires_grad_()
    model = getattr(detection, name)(weights=None, weights_backbone=None).to(image.device)
    if "rcnn" in name:
        rpn, predictor = model.rpn.head, model.roi_heads.box_predictor
        heads = {rpn.cls_logits: 1.0, rpn.bbox_pred: 0.2, predictor.cls_score: 3.0, predictor.bbox_pred: 1.0}
        logits = _outputs(model, image, heads, predictor.cls_score)
        predictor.cls_score.bias[0] += background_shift(logits, 0, model.roi_heads.score_thresh, RCNN_CANDIDATES)
        return model
    classes, boxes = model.head.classification_head, model.head.regression_head
    logits = _outputs(model, image, {classes.cls_logits: 1.0, boxes.bbox_reg: 0.2}, classes)
    threshold = model.score_thresh
    if "fcos" in name:  # its score is the geometric mean of class and centredness, and its boxes are distances
        threshold = 2 * threshold**2
        boxes.bbox_reg.bias += 3
    classes.cls_logits.bias += shift_to_pass(logits, threshold, DENSE_CANDIDATES)
    return model


def _inference(name: str, setting: Setting, layout: str = "NCHW") -> Load:
    image, batch = generated_image().to(setting.device) / 255, batch_size(setting, 4 if "ssd" in name else 2)
    model = _build(name, image).to(memory_format=LAYOUTS[layout])
    return Load(inference(setting, lambda: model([image] * batch)), partial(same_detections, setting), batch)


def _training(name: str, setting: Setting) -> Load:
    image = generated_image().to(setting.device) / 255
    model, boxes = _build(name, image), object_boxes(OBJECTS, *image.shape[1:])
    masks = torch.zeros(OBJECTS, *image.shape[1:], dtype=torch.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.long().tolist(), strict=True):
        mask[y1:y2, x1:x2] = 1
    truth = {"boxes": boxes, "labels": torch.randint(1, 81, (OBJECTS,)), "masks": masks}
    batch = batch_size(setting, 2)
    images, targets = [image] * batch, [{key: value.to(setting.device) for key, value in truth.items()}] * batch
    load = training_step(model, lambda: torch.stack([*model(images, targets).values()]).sum(), setting, batch)
    for norm in model.modules():  # frozen, as with pretrained weights
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.eval().requires_grad_(False)
    return replace(load, checked=first_draws()(load.call))


def _forward(name: str) -> Forward:
    """An R-CNN's network is its backbone alone."""
    if name == "ssd300_vgg16":
        model = detection.ssd300_vgg16(weights_backbone=None, num_classes=3)
        model.backbone = _Ssd300Maps()
    else:
        sizes = {"min_size": 64, "max_size": 96, "num_classes": 3, "box_batch_size_per_image": 32}
        model = getattr(detection, name)(weights_backbone=None, **sizes)
    images = [torch.rand(3, 64, 96) for _ in range(COUNTED_IMAGES)]
    targets = [{"boxes": object_boxes(OBJECTS, 64, 96), "labels": torch.randint(1, 3, (OBJECTS,))} for _ in images]
    return Forward(lambda: model(images, targets), [model.backbone, *([] if "rcnn" in name else [model.head])])


class _Ssd300Maps(torch.nn.Module):
    """Stands in for VGG, whose input cannot be made smaller."""

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        shapes = zip((512, 1024, 512, 256, 256, 256), (38, 19, 10, 5, 3, 1), strict=True)
        return {side: torch.randn(len(images), channels, side, side) for channels, side in shapes}


LOADS = {
    "Faster R-CNN inference": partial(_inference, "fasterrcnn_resnet50_fpn"),
    "Mask R-CNN inference": partial(_inference, "maskrcnn_resnet50_fpn"),
    "Mask R-CNN inference, channels_last": partial(_inference, "maskrcnn_resnet50_fpn", layout="channels_last"),
    "Keypoint R-CNN inference": partial(_inference, "keypointrcnn_resnet50_fpn"),
    "RetinaNet inference": partial(_inference, "retinanet_resnet50_fpn"),
    "FCOS inference": partial(_inference, "fcos_resnet50_fpn"),
    "SSD300 inference": partial(_inference, "ssd300_vgg16"),
    "Faster R-CNN training step": partial(_training, "fasterrcnn_resnet50_fpn"),
    "Mask R-CNN training step": partial(_training, "maskrcnn_resnet50_fpn"),
    "RetinaNet training step": partial(_training, "retinanet_resnet50_fpn"),
    "SSD300 training step": partial(_training, "ssd300_vgg16"),
}
FORWARDS = {
    "Faster R-CNN": partial(_forward, "fasterrcnn_resnet50_fpn"),
    "RetinaNet": partial(_forward, "retinanet_resnet50_fpn"),
    "SSD300": partial(_forward, "ssd300_vgg16"),
}
CPU_TARGETS = {"Mask R-CNN inference": 1.4, "Mask R-CNN inference, channels_last": 1.4}
