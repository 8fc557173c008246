"""Whole detectors against the libraries that ship them. fastdet loads the peer's own checkpoint."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import fastdet
from baselines.layers import plain_layers
from baselines.shipped import MmdetCascade, TorchvisionSsd
from fastdet import models
from harness.case import OURS, Case, Setting, Target, Work, size_in_bytes
from harness.checks import Found, Tolerance, check_same_detections, unpad
from harness.inputs import generated_image

W40 = "hr-cascade-rcnn-w40"


def race(setting: Setting, size: str, image: Tensor, library: str, peer: TorchvisionSsd | MmdetCascade) -> Work:
    with tempfile.TemporaryDirectory() as folder:
        peer.save(Path(folder, "peer.pth"))
        model = fastdet.load(Path(folder, "peer.pth"))
    check = partial(check_same_detections, tolerance=Tolerance.of(setting.device, setting.dtype))
    work = Work(setting, size, check, size_in_bytes(image, *model.parameters()), _flops(model, image))
    fast = model.to(setting.device).optimize(setting.dtype)

    def theirs() -> list[Found]:
        with torch.no_grad(), torch.autocast(setting.device.type, setting.dtype, setting.dtype != torch.float32):
            return peer([image])

    work.add(OURS, lambda: unpad(*fast(image[None])))
    work.add(library, theirs)
    return work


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
    Case(W40, W40, hr_cascade_rcnn, [Target("mmdet", 2)], [Target("mmdet", 3)], ships_with="mmdet"),
]
