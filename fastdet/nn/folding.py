"""Rewrites a network for inference, in place, to give the same results in fewer passes.

Afterwards its weights must never change or move, and its state dict is no checkpoint.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.backbones import TimmBackbone
from fastdet.nn.conv import Conv, ConvSequence, can_fold, takes_cpu_form
from fastdet.nn.dilated_chain import DilatedConvChain
from fastdet.nn.enhancement import ContextBlock, EnhancedFeatureBlock
from fastdet.nn.heads import BoxHead, MultiboxHead
from fastdet.nn.residual import HighResolutionModule, ResidualBlock


@torch.no_grad()
def fold(model: nn.Module, dtype: torch.dtype, layout: torch.memory_format, fused_by_cudnn: bool = False) -> None:
    """Prepares `model` for maps of `dtype` and `layout`. cuDNN can apply a bias, one residual and a ReLU itself."""
    fold_batch_norms(model)
    if not takes_cpu_form(next(model.parameters())):
        _merge_passes(model)
    for layer in model.to(dtype).modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight.data = layer.weight.contiguous(memory_format=layout)
        if isinstance(layer, Conv):
            pads_plainly = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
            layer._fused_by_cudnn = fused_by_cudnn and pads_plainly and torch.backends.cudnn.enabled
            if layer.suits_winograd:
                layer._packed = ops.pack_conv3x3(layer.weight)
        elif isinstance(layer, BoxHead) and layout == torch.contiguous_format:
            layer.read_channels_first()
    for layer in model.modules():
        if isinstance(layer, DilatedConvChain):
            layer.freeze()


@torch.no_grad()
def fold_batch_norms(model: nn.Module) -> None:
    """Joins each `Conv` with the batch norm after it, in the modules whose children run in their order."""
    for parent in model.modules():
        if isinstance(parent, ConvSequence | ResidualBlock | TimmBackbone):
            for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, Conv) and can_fold(norm):
                    conv.weight, conv.bias = map(_fixed, conv.folded(norm))
                    setattr(parent, name, nn.Identity())


def _merge_passes(parent: nn.Module) -> None:
    """What saves launches on a GPU, and would only add arithmetic on a CPU."""
    if isinstance(parent, HighResolutionModule):
        rows = [[_take_last_bias(path) for path in paths if any(path.children())] for paths in parent.fuse_layers]
        parent.biases = nn.ParameterList(_fixed(torch.stack(biases).sum(0)) for biases in rows)
    for name, child in list(parent.named_children()):
        _merge_passes(child)
        if merged := _MERGED.get(type(child)):
            setattr(parent, name, merged(child))


class _MergedFeatureBlock(nn.Module):
    """An `EnhancedFeatureBlock` whose convolutions are padded with zeros, so that nothing is sliced or concatenated.

    A spare channel of the first computes the mean that gates the input.
    """

    def __init__(self, block: EnhancedFeatureBlock) -> None:
        super().__init__()
        self.reduce, self.middle, self.expand = (layer for layer in block.convs if isinstance(layer, Conv))
        spare, passed = 8 - len(self.reduce.weight) % 8, block.channels - block.width
        _pad(self.reduce, spare, passed).weight[-1] = 1 / block.channels
        _pad(self.middle, 0, spare)
        shift = _take_last_bias(_pad(self.expand, passed, 0))
        ones = torch.ones_like(shift)
        self.bias = _fixed(_take_last_bias(self.reduce))
        self.passing = _fixed(torch.stack([0 * ones, ones, F.pad(ones[:passed], (block.width, 0)), shift]))

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        convolved = self.expand(self.middle(ops.conv_epilogue(reduced, self.bias, relu=True), relu=True))
        mean, variance, scale, shift = self.passing
        joined = ops.conv_epilogue(x, norm=ops.FrozenNorm(mean, variance, scale, shift, 0.0), residuals=[convolved])
        return joined.addcmul_(x, reduced[:, -1:].sigmoid())


class _MergedContextBlock(nn.Module):
    """A `ContextBlock` whose three branches share one bias and ReLU."""

    def __init__(self, block: ContextBlock) -> None:
        super().__init__()
        self.block, branches = block, (block.near, block.middle, block.far)
        self.bias = _fixed(torch.cat([_take_last_bias(branch) for branch in branches]))
        for branch in branches:
            del branch[-1]

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv_epilogue(self.block(x), self.bias, relu=True)


class _MergedHead(nn.Module):
    """A `MultiboxHead` that adds each level's bias on the way to its place among the rows."""

    def __init__(self, head: MultiboxHead) -> None:
        super().__init__()
        self.columns, self.predictors = head.columns, head.predictors
        self.biases = nn.ParameterList(_fixed(_take_last_bias(conv)) for conv in head.predictors)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        outputs = [conv(x).permute(0, 2, 3, 1) for conv, x in zip(self.predictors, levels, strict=True)]
        ends = list(accumulate((output.shape[1:].numel() for output in outputs), initial=0))
        values = outputs[0].new_empty(len(outputs[0]), ends[-1])
        for output, bias, (start, end) in zip(outputs, self.biases, pairwise(ends), strict=True):
            torch.add(output, bias, out=values[:, start:end].view(output.shape))
        rows = values.unflatten(1, (ends[-1] // self.columns, self.columns))
        return rows[..., :4], rows[..., 4:]


_MERGED: dict[type, Any] = {
    EnhancedFeatureBlock: _MergedFeatureBlock,
    ContextBlock: _MergedContextBlock,
    MultiboxHead: _MergedHead,
}


def _take_last_bias(layers: nn.Module) -> Tensor:
    *_, conv = (layer for layer in layers.modules() if isinstance(layer, Conv))
    bias, conv.bias = conv.bias, None
    assert bias is not None
    return bias


def _pad(conv: Conv, outputs: int, inputs: int) -> Conv:
    assert conv.bias is not None
    conv.weight = _fixed(F.pad(conv.weight, (0, 0, 0, 0, 0, inputs, 0, outputs)))
    conv.bias = _fixed(F.pad(conv.bias, (0, outputs)))
    return conv


def _fixed(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)
