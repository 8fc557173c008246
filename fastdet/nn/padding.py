"""Pads a folded network's channels with zeros to multiples of 8, which tensor cores need for their 16-byte loads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet.nn.backbones import VGG16, HRNet, TimmBackbone
from fastdet.nn.conv import Conv
from fastdet.nn.necks import HRFPN
from fastdet.nn.residual import HighResolutionModule

MULTIPLE = 8


class PaddedConv(Conv):
    """A `Conv` with padded weights that still takes and returns the channels that it had. Its output may be a view."""

    def forward(self, input: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if missing := self.weight.shape[1] - input.shape[1]:
            input = F.pad(input, (0, 0, 0, 0, 0, missing))
        return super().forward(input, *arguments, **options)[:, : self.out_channels]


def pad_channels(model: nn.Module) -> None:
    """The pixels' three colours, HRNet's branches, and whatever the heads predict."""
    backbone, neck = model.get_submodule("backbone"), getattr(model, "neck", None)
    if first := _first_conv(backbone):
        pad(first, 0, _spare(first.in_channels)).__class__ = PaddedConv
    if isinstance(backbone, HRNet) and isinstance(neck, HRFPN):
        _pad_hrnet(backbone, neck)
    for name, layer in model.named_modules():
        if type(layer) is Conv and layer.groups == 1 and any(part.startswith("predictor") for part in name.split(".")):
            pad(layer, _spare(layer.out_channels), 0).__class__ = PaddedConv


def input_channels(backbone: nn.Module) -> int:
    """How many channels the pixels need, if the first convolution is not to pad them itself."""
    first = _first_conv(backbone)
    return 3 if first is None else first.weight.shape[1]


def pad(conv: Conv, outputs: int, inputs: int) -> Conv:
    """Appends `outputs` filters and `inputs` channels of zeros."""
    conv.weight = fixed(F.pad(conv.weight, (0, 0, 0, 0, 0, inputs, 0, outputs)))
    if conv.bias is not None:
        conv.bias = fixed(F.pad(conv.bias, (0, outputs)))
    return conv


def pad_parts(values: Tensor, widths: Sequence[int], dim: int) -> Tensor:
    """Pads each part of a dimension that is a concatenation of these `widths`."""
    parts = values.movedim(dim, -1).split(list(widths), -1)
    return torch.cat([F.pad(part, (0, _spare(part.shape[-1]))) for part in parts], -1).movedim(-1, dim).contiguous()


def fixed(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def _pad_hrnet(backbone: HRNet, neck: HRFPN) -> None:
    """The added channels stay zero through every sum and ReLU, so the maps keep them until the neck."""
    for layer in backbone.modules():
        if isinstance(layer, Conv):
            pad(layer, _spare(layer.weight.shape[0]), _spare(layer.weight.shape[1]))
        elif isinstance(layer, HighResolutionModule) and layer.biases is not None:
            layer.biases = nn.ParameterList(fixed(pad_parts(bias, bias.shape, 0)) for bias in layer.biases)
    neck.reduce.weight = fixed(pad_parts(neck.reduce.weight, backbone.channels, 1))


def _first_conv(backbone: nn.Module) -> Conv | None:
    """The only layer that reads the pixels, in the backbones where that is known."""
    convs = (layer for layer in backbone.modules() if isinstance(layer, Conv))
    return next(convs) if isinstance(backbone, VGG16 | TimmBackbone) else None


def _spare(channels: int) -> int:
    return -channels % MULTIPLE
