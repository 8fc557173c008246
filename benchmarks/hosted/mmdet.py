"""MMDetection's models, on a COCO image of the commonest shape at the size that their configs give it."""

from functools import partial
from typing import Any

from baselines.mmdetection import MmdetModel
from fastdet.errors import FastdetError
from harness.checks import check_close
from harness.inputs import generated_image
from harness.machine import installed
from harness.workload import CANDIDATES
from hosted import OBJECTS, Setting, Work, same_detections

# Each model's name, input and scores above its threshold. That is 0.001 for RTMDet, and 0.05 for the first two.
MODELS = {
    "Mask R-CNN R50": ("mask-rcnn", (800, 1067), CANDIDATES),
    "RetinaNet R50": ("retinanet", (800, 1067), CANDIDATES),
    "RTMDet-s": ("rtmdet", (640, 640), 20_000),
    "Deformable DETR R50": ("deformable-detr", (800, 1067), 0),
}
TARGETS = {"Mask R-CNN R50": 1.3}


def _build(title: str, setting: Setting) -> MmdetModel:
    if not installed("mmcv._ext"):
        raise FastdetError("the unpatched side needs compiled mmcv, which mmcv-lite lacks; see docs/benchmarks.md")
    name, size, candidates = MODELS[title]
    return MmdetModel(name, generated_image(*size).to(setting.device), candidates)


def _inference(title: str, setting: Setting) -> Work:
    def check(ours: Any, theirs: Any) -> str:
        candidates = MODELS[title][2]
        return f"{candidates:,} candidates, " * bool(candidates) + same_detections([ours], [theirs])

    return Work(_build(title, setting).predict, check, TARGETS.get(title))


def _training(title: str, setting: Setting) -> Work:
    def check(ours: Any, theirs: Any) -> str:
        # Proposals of equal score come in another order, so Mask R-CNN samples a few others.
        check_close(ours[0]["loss"], theirs[0]["loss"], 2e-2 if "R-CNN" in title else setting.tolerance)
        return f"{OBJECTS} objects"

    return Work(_build(title, setting).train, check)


WORKS = {f"{title}, inference": partial(_inference, title) for title in MODELS} | {
    f"{title}, training": partial(_training, title) for title in MODELS
}
