"""A fastdet model's network in ordinary layers: each convolution, norm, ReLU, resize and concat is its own call."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from baselines import blocks
from fastdet.models import Detector
from fastdet.nn import DilatedConvChain
from fastdet.nn.conv import Conv, ConvSequence
from fastdet.nn.enhancement import AdjacentFusion
from fastdet.nn.necks import HRFPN


class PlainConv(nn.Conv2d):
    def forward(self, input: Tensor, norm: nn.Module | None = None, relu: bool = False) -> Tensor:
        output = super().forward(input)
        output = output if norm is None else norm(output)
        return output.relu_() if relu else output


class PlainChain(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return blocks.dilated_chain(self, features)


class PlainFusion(AdjacentFusion):
    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        return blocks.upsample_concat([self.shallow(shallow), self.deep(deep)])


class PlainHRFPN(HRFPN):
    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        pooled = [blocks.reduce_then_upsample(maps, self.reduce)]
        while len(pooled) < len(self.outputs):
            pooled.append(F.avg_pool2d(pooled[-1], 2))
        return [conv(x) for conv, x in zip(self.outputs, pooled, strict=True)]


_PLAIN = {
    Conv: PlainConv,
    ConvSequence: nn.Sequential,
    DilatedConvChain: PlainChain,
    AdjacentFusion: PlainFusion,
    HRFPN: PlainHRFPN,
}


def plain_layers(model: Detector) -> Any:
    """A copy with the same state dict, whose `backbone`, `pyramid` and predicting layers call no fastdet op."""
    layers = copy.deepcopy(model).eval().requires_grad_(False)
    for layer in layers.modules():
        layer.__class__ = _PLAIN.get(type(layer), type(layer))
        if isinstance(layer, nn.ReLU):
            layer.inplace = True
    return layers
