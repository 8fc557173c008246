"""Whole detectors against the libraries that ship them, whose own checkpoints fastdet loads, and ONNX Runtime."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import fastdet
from baselines.layers import plain_layers
from baselines.runtime import OnnxRuntime
from baselines.shipped import MmdetCascade, TorchvisionSsd
from fastdet import models
from harness.case import LAYOUTS, ONNX, OURS, Case, Setting, Target, Work, size_in_bytes
from harness.checks import Found, Tolerance, check_same_detections, unpad
from harness.inputs import generated_image
from harness.workload import choose_images, untrained

W40 = "hr-cascade-rcnn-w40"


def ours_and_onnx(setting: Setting, size: str, image: Tensor, model: models.Detector) -> Work:
    check = partial(check_same_detections, tolerance=Tolerance.of(setting.device, setting.dtype))
    work = Work(setting, size, check, size_in_bytes(image, *model.parameters()), _flops(model, image))
    fast = model.to(setting.device).optimize(setting.dtype)
    work.add(OURS, lambda: unpad(*fast(image[None])))
    work.add(ONNX, OnnxRuntime(model, image, setting.dtype))
    return work


def race(setting: Setting, size: str, image: Tensor, library: str, peer: TorchvisionSsd | MmdetCascade) -> Work:
    with tempfile.TemporaryDirectory() as folder:
        peer.save(Path(folder, "peer.pth"))
        work = ours_and_onnx(setting, size, image, fastdet.load(Path(folder, "peer.pth")))

    def theirs(laid_out: TorchvisionSsd | MmdetCascade) -> list[Found]:
        with torch.no_grad(), torch.autocast(setting.device.type, setting.dtype, setting.dtype != torch.float32):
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


def _flops(model: models.Detector, image: Tensor) -> int:
    """Of direct convolutions and matrix products. Winograd's form needs fewer, so it can pass below this floor."""
    layers = plain_layers(model).to("meta")
    with FlopCounterMode(display=False) as counter:
        layers.network(image[None].to("meta"))
    return counter.get_total_flops()


CASES = [
    Case(
        "ssd300", "ssd300", ssd300, [Target("torchvision", 1.7)], [Target("torchvision", 3)], ships_with="torchvision"
    ),
    *(Case(name, name, partial(enhanced_ssd, name=name), ships_with=ONNX) for name in ("afe-ssd300", "rmfe-ssd300")),
    Case(W40, W40, hr_cascade_rcnn, [Target("mmdet", 2)], [Target("mmdet", 3)], ships_with="mmdet"),
]
