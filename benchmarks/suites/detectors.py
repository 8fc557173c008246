"""Whole detectors against the libraries that ship them, whose own checkpoints fastdet loads, and ONNX Runtime.

A call takes one image that is resized and on the device already. A model whose peer is not installed is left out.
"""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import fastdet
from baselines.runtime import OnnxRuntime
from baselines.shipped import MmdetCascade, TorchvisionSsd
from fastdet import models
from harness.case import LAYOUTS, ONNX, Case, Setting, Suite, Work
from harness.checks import Found, Tolerance, check_same_detections, unpad
from harness.inputs import generated_image
from harness.results import OURS
from harness.targets import Target
from harness.workload import choose_images, untrained

W40 = "hr-cascade-rcnn-w40"


def ours_and_onnx(setting: Setting, size: str, image: Tensor, model: models.Detector) -> Work:
    check = partial(check_same_detections, tolerance=Tolerance.of(setting.device, setting.dtype))
    work = Work(setting, size, check)
    fast = model.to(setting.device).optimize(setting.dtype)
    work.add(OURS, lambda: unpad(*fast(image[None])))
    work.add(ONNX, OnnxRuntime(model, image, setting.dtype))
    return work


def race(setting: Setting, size: str, image: Tensor, library: str, peer: TorchvisionSsd | MmdetCascade) -> Work:
    with tempfile.TemporaryDirectory() as folder:
        peer.save(Path(folder, "peer.pth"))
        work = ours_and_onnx(setting, size, image, fastdet.load(Path(folder, "peer.pth")))

    def theirs(laid_out: TorchvisionSsd | MmdetCascade) -> list[Found]:
        with torch.no_grad(), setting.autocast():
            return laid_out([image])

    for layout, memory_format in LAYOUTS.items():
        laid_out = copy.copy(peer)
        laid_out.model = copy.deepcopy(peer.model).to(memory_format=memory_format)
        work.add(library, partial(theirs, laid_out), layout)
    return work


@torch.no_grad()
def enhanced_ssd(setting: Setting, name: str) -> Work:
    model, pixels = untrained(name), generated_image(300, 300)
    choose_images(model, [pixels], seconds=0, calibrate=True)
    return ours_and_onnx(setting, "one 300×300 image, 20 classes", (pixels / 255).to(setting.device), model)


def ssd300(setting: Setting) -> Work:
    image = (generated_image(300, 300) / 255).to(setting.device)
    return race(setting, "one 300×300 image, 90 classes", image, "torchvision", TorchvisionSsd(image))


def hr_cascade_rcnn(setting: Setting) -> Work:
    image = (generated_image(800, 1344) / 255).to(setting.device)
    return race(setting, "one 800×1344 image, 80 classes", image, "mmdet", MmdetCascade(W40, image))


def cases(args: argparse.Namespace) -> list[Case]:
    needing = [
        ("torchvision", Case("ssd300", "ssd300", ssd300, [Target("torchvision", 1.7)], [Target("torchvision", 3)])),
        *((ONNX, Case(name, name, partial(enhanced_ssd, name=name))) for name in ("afe-ssd300", "rmfe-ssd300")),
        ("mmdet", Case(W40, W40, hr_cascade_rcnn, [Target("mmdet", 2)], [Target("mmdet", 3)])),
    ]
    return [case for peer, case in needing if peer in args.peers]


SUITE = Suite(cases, peers=("torchvision", "mmdet", ONNX), rounds=1)
