"""Inference on a CPU, where convolutions take nine tenths of an R-CNN's time.

Wide 3×3 ones get our kernel. Stock backbones and mask heads run in channels_last inside, and return NCHW as before.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.ops.conv3x3 import kernel_pays
from fastdet.patching.changes import Change, Route, Swap, covered

# Where the layers come from that are known to take any layout.
_STOCK = (
    "torch.nn.modules.",
    "torchvision.ops.",
    "torchvision.models._utils",
    "torchvision.models.resnet",
)
_MIN_CHANNELS = 128  # on 100×168 pixels in NCHW, 64 channels lose a fifth to the changes of layout, and 128 gain one


def changes(torchvision: ModuleType) -> Iterator[Change]:
    detection = torchvision.models.detection
    yield Swap(torchvision.ops.Conv2dNormActivation, "forward", _block)
    yield Swap(detection.mask_rcnn.MaskRCNNHeads, "forward", _mask_head)
    yield Route(detection.backbone_utils.BackboneWithFPN, "forward", _backbone)


def _backbone(self: Any, x: Tensor) -> dict[str, Tensor]:
    if not _may_change_layout(self, x):
        return NotImplemented
    levels = self.fpn(self.body(x.contiguous(memory_format=torch.channels_last)))
    return type(levels)((name, level.contiguous()) for name, level in levels.items())


@functools.wraps(nn.Sequential.forward)  # whose source TorchScript then compiles
def _mask_head(self: nn.Sequential, input: Tensor) -> Tensor:
    if not _may_change_layout(self, input):
        return nn.Sequential.forward(self, input)
    return nn.Sequential.forward(self, input.contiguous(memory_format=torch.channels_last)).contiguous()


@functools.wraps(nn.Sequential.forward)
def _block(self: nn.Sequential, input: Tensor) -> Tensor:
    layer: Any
    for layer in self:
        if _suits_kernel(layer, input):
            nchw = input.is_contiguous() and layer.weight.is_contiguous()
            input = ops.conv3x3(input, layer.weight, layer.bias)
            input = input.contiguous() if nchw else input
        else:
            input = layer(input)
    return input


def _may_change_layout(model: nn.Module, input: Tensor) -> bool:
    """Only if everything is NCHW, and none of the user's code could see the difference."""
    if not (_in_cpu_inference(input) and input.dim() == 4 and input.is_contiguous()):
        return False
    inner = list(model.modules())[1:]
    stock = all(type(layer).__module__.startswith(_STOCK) and not _hooked(layer) for layer in inner)
    return stock and all(parameter.is_contiguous() for parameter in model.parameters())


def _suits_kernel(layer: nn.Module, input: Tensor) -> bool:
    if type(layer) is not nn.Conv2d or not _in_cpu_inference(input) or _hooked(layer):
        return False
    form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    wide = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and min(layer.weight.shape[:2]) >= _MIN_CHANNELS
    return wide and kernel_pays(input, layer.weight, is_packed=False)


def _in_cpu_inference(input: Tensor) -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and covered([input]) and input.is_cpu


def _hooked(layer: nn.Module) -> bool:
    return bool(nn.modules.module._has_any_global_hook() or layer._forward_hooks or layer._forward_pre_hooks)
