"""MMDetection's models, on a COCO image of the commonest shape at the size that their configs give it."""

from functools import partial
from typing import Any

from baselines.mmdetection import MmdetModel
from harness.case import Setting
from harness.checks import check_close
from harness.inputs import generated_image
from harness.workload import CANDIDATES
from libraries import OBJECTS, Load, batch_size, same_detections

# Each model's name, input and scores above its threshold. That is 0.001 for RTMDet, and 0.05 for the first two.
MODELS = {
    "Mask R-CNN R50": ("mask-rcnn", (800, 1067), CANDIDATES),
    "RetinaNet R50": ("retinanet", (800, 1067), CANDIDATES),
    "RTMDet-s": ("rtmdet", (640, 640), 20_000),
    "Deformable DETR R50": ("deformable-detr", (800, 1067), 0),
}
CPU_TARGETS = {"Mask R-CNN R50, inference": 1.3}


def _build(title: str, setting: Setting) -> MmdetModel:
    name, size, candidates = MODELS[title]
    model = MmdetModel(name, generated_image(*size).to(setting.device), candidates)
    model.batch = batch_size(setting, 32 if name == "rtmdet" else 2)
    return model


def _inference(title: str, setting: Setting) -> Load:
    def check(ours: Any, theirs: Any) -> str:
        candidates = MODELS[title][2]
        return f"{candidates:,} candidates, " * bool(candidates) + same_detections(setting, [ours], [theirs])

    model = _build(title, setting)
    return Load(setting.autocast()(model.predict), check, model.batch)


def _training(title: str, setting: Setting) -> Load:
    def check(ours: Any, theirs: Any) -> str:
        # Proposals of equal score come in another order, so Mask R-CNN samples a few others.
        check_close(ours[0]["loss"], theirs[0]["loss"], max(2e-2 * ("R-CNN" in title), setting.tolerance))
        return f"{OBJECTS} objects"

    model = _build(title, setting)
    return Load(setting.autocast()(model.train), check, model.batch)


LOADS = {f"{title}, inference": partial(_inference, title) for title in MODELS} | {
    f"{title}, training": partial(_training, title) for title in MODELS
}
