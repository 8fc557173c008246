"""Inference on a CPU, where convolutions take nine tenths of an R-CNN's time.

Wide 3×3 ones get our kernel. Stock backbones and mask heads run in channels_last inside, and return NCHW as before.
Every layer is still called, so its own code always runs.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdet import ops
from fastdet.ops.conv3x3 import kernel_pays
from fastdet.patching.coverage import require, require_stock
from fastdet.patching.layouts import require_cpu_inference, require_hidden_layout
from fastdet.patching.routes import Route

# Where the layers come from that are known to take any layout.
_STOCK = ("torch.nn.modules.", "torchvision.ops.", "torchvision.models._utils", "torchvision.models.resnet")
_MIN_CHANNELS = 128  # on 100×168 pixels in NCHW, 64 channels lose a fifth to the changes of layout, and 128 gain one
_PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups


class _WideConvolutions(TorchFunctionMode):
    """Sends the `conv2d` that a layer calls to our kernel, if it is one that the kernel is faster at."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or kwargs or args[3:] != _PLAIN or not _suits_kernel(args[0], args[1]):
            return func(*args, **kwargs or {})
        input, weight, bias = args[:3]
        output = ops.conv3x3(input, weight, bias)
        return output.contiguous() if input.is_contiguous() and weight.is_contiguous() else output


def _suits_kernel(input: Tensor, weight: Tensor) -> bool:
    wide = weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= _MIN_CHANNELS and input.shape[1] == weight.shape[1]
    dense = input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
    return wide and dense and type(weight) in (Tensor, nn.Parameter) and kernel_pays(input, weight, is_packed=False)


def _covers_block(self: nn.Sequential, input: Any) -> None:
    require_cpu_inference(input)
    layer: Any = next(iter(self), None)
    plain = layer.__class__ is nn.Conv2d and (layer.stride, layer.padding, layer.dilation, layer.groups) == _PLAIN
    require(plain and _suits_kernel(input, layer.weight), "it is not a wide 3×3 convolution")
    require_stock(self, _STOCK)


def _block(self: nn.Sequential, input: Tensor) -> Tensor:
    for index, layer in enumerate(self):
        with _WideConvolutions() if index == 0 else contextlib.nullcontext():
            input = layer(input)
    return input


def _mask_head(self: nn.Sequential, input: Tensor) -> Tensor:
    return nn.Sequential.forward(self, input.contiguous(memory_format=torch.channels_last)).contiguous()


def _backbone(self: Any, x: Tensor) -> dict[str, Tensor]:
    levels = self.fpn(self.body(x.contiguous(memory_format=torch.channels_last)))
    return type(levels)((name, level.contiguous()) for name, level in levels.items())


ROUTES = [
    Route("torchvision.ops.misc:Conv2dNormActivation.forward", _covers_block, _block, ["torch.nn:Sequential.forward"]),
    Route(
        "torchvision.models.detection.mask_rcnn:MaskRCNNHeads.forward",
        lambda self, input: require_hidden_layout(self, input, _STOCK),
        _mask_head,
    ),
    Route(
        "torchvision.models.detection.backbone_utils:BackboneWithFPN.forward",
        lambda self, x: require_hidden_layout(self, x, _STOCK),
        _backbone,
    ),
]
