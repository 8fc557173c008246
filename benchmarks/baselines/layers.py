"""A fastdet model's network in ordinary layers: each convolution, norm, ReLU, resize and concat is its own call."""

import copy
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from baselines import blocks
from fastdet.models import Detector
from fastdet.nn import DilatedConvChain
from fastdet.nn.backbones import VGG16, Backbone
from fastdet.nn.conv import Conv, ConvSequence
from fastdet.nn.enhancement import AdjacentFusion
from fastdet.nn.necks import HRFPN
from fastdet.nn.residual import HighResolutionModule


class PlainConv(nn.Conv2d):
    def __call__(
        self, input: Tensor, norm: nn.Module | None = None, relu: bool = False, residuals: Sequence[Tensor] = ()
    ) -> Tensor:
        """Residuals are added outside the module, so that its hooks see the convolution's own output."""
        output = super().__call__(input, norm, relu and not residuals)
        for residual in residuals:
            output += _nearest(residual, output)
        return output.relu_() if relu and residuals else output

    def forward(self, input: Tensor, norm: nn.Module | None = None, relu: bool = False) -> Tensor:
        output = super().forward(input)
        output = output if norm is None else norm(output)
        return output.relu_() if relu else output


class PlainVGG16(VGG16):
    forward = Backbone.forward


class PlainHighResolutionModule(HighResolutionModule):
    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [branch(x) for branch, x in zip(self.branches, maps, strict=True)]
        return [self._fuse(index, maps) for index in range(len(self.fuse_layers))]

    def _fuse(self, index: int, maps: list[Tensor]) -> Tensor:
        terms = (_nearest(path(x), maps[index]) for path, x in zip(self.fuse_layers[index], maps, strict=True))
        return reduce(torch.add, terms).relu_()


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


def _nearest(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape == like.shape else F.interpolate(x, like.shape[2:])


_PLAIN = {
    Conv: PlainConv,
    ConvSequence: nn.Sequential,
    DilatedConvChain: PlainChain,
    AdjacentFusion: PlainFusion,
    VGG16: PlainVGG16,
    HighResolutionModule: PlainHighResolutionModule,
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


def fold_batch_norms(layers: nn.Module) -> None:
    """Joins each convolution with the batch norm that is its next sibling."""
    for parent in list(layers.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
                setattr(parent, name, nn.Identity())
