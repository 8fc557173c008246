"""Rewrites a network for inference, in place, to give the same results in fewer passes.

Afterwards its weights must never change or move, and its state dict is no checkpoint.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.backbones import TimmBackbone
from fastdet.nn.constant import Constant
from fastdet.nn.conv import Conv, ConvSequence, can_fold, takes_cpu_path
from fastdet.nn.dilated_chain import DilatedConvChain
from fastdet.nn.enhancement import ContextBlock, EnhancedFeatureBlock
from fastdet.nn.heads import BoxHead, MultiboxHead
from fastdet.nn.padding import fixed, pad, pad_channels, pad_parts
from fastdet.nn.residual import HighResolutionModule, ResidualBlock
from fastdet.nn.streams import parallel_map


@torch.no_grad()
def fold(
    model: nn.Module, dtype: torch.dtype, layout: torch.memory_format, padded: bool = False, plain_chains: bool = False
) -> None:
    """Prepares `model` for maps of `dtype` and `layout`.

    On a GPU, its channels may be `padded` for tensor cores, and its dilated chains may become plain convolutions.
    """
    fold_batch_norms(model)
    if not takes_cpu_path(next(model.parameters())):
        _merge_passes(model, _MERGED | ({DilatedConvChain: _PlainChain} if plain_chains else {}))
        if padded:
            pad_channels(model)
    for layer in model.to(dtype).modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight.data = layer.weight.contiguous(memory_format=layout)
        if isinstance(layer, Conv) and layer.suits_winograd:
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
                    conv.weight, conv.bias = map(fixed, conv.folded(norm))
                    setattr(parent, name, nn.Identity())


def _merge_passes(parent: nn.Module, replacements: dict[type, Any]) -> None:
    """What saves launches on a GPU, and would only add arithmetic on a CPU."""
    if isinstance(parent, HighResolutionModule):
        rows = [[_take_last_bias(path) for path in paths if any(path.children())] for paths in parent.fuse_layers]
        parent.biases = nn.ParameterList(fixed(torch.stack(biases).sum(0)) for biases in rows)
    for name, child in list(parent.named_children()):
        _merge_passes(child, replacements)
        if merged := replacements.get(type(child)):
            setattr(parent, name, merged(child))


class _MergedFeatureBlock(nn.Module):
    """An `EnhancedFeatureBlock` whose convolutions are padded with zeros, so that nothing is sliced or concatenated.

    A spare channel of the first computes the mean that gates the input.
    """

    def __init__(self, block: EnhancedFeatureBlock) -> None:
        super().__init__()
        self.reduce, self.middle, self.expand = (layer for layer in block.convs if isinstance(layer, Conv))
        spare, passed = 8 - len(self.reduce.weight) % 8, block.channels - block.width
        pad(self.reduce, spare, passed).weight[-1] = 1 / block.channels
        pad(self.middle, 0, spare)
        shift = _take_last_bias(pad(self.expand, passed, 0))
        ones = torch.ones_like(shift)
        self.bias = fixed(_take_last_bias(self.reduce))
        self.passing = fixed(torch.stack([0 * ones, ones, F.pad(ones[:passed], (block.width, 0)), shift]))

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
        self.bias = fixed(torch.cat([_take_last_bias(branch) for branch in branches]))
        for branch in branches:
            del branch[-1]

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv_epilogue(self.block(x), self.bias, relu=True)


class _MergedHead(MultiboxHead):
    """A `MultiboxHead` that adds each level's bias on the way to its place among the rows."""

    def __init__(self, head: MultiboxHead) -> None:
        nn.Module.__init__(self)
        self.columns, self.predictors = head.columns, head.predictors
        self.biases = nn.ParameterList(fixed(_take_last_bias(conv)) for conv in head.predictors)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        def predict(conv: nn.Module, bias: Tensor, x: Tensor, place: Tensor) -> None:
            output = conv(x).permute(0, 2, 3, 1)
            torch.add(output, bias, out=place.view(output.shape))

        sizes = [x.shape[2] * x.shape[3] * len(bias) for x, bias in zip(levels, self.biases, strict=True)]
        values = levels[0].new_empty(len(levels[0]), sum(sizes))
        parallel_map(predict, self.predictors, self.biases, levels, values.split(sizes, 1))
        rows = values.unflatten(1, (sum(sizes) // self.columns, self.columns))
        return rows[..., :4], rows[..., 4:]


class _PlainChain(nn.Module):
    """A `DilatedConvChain` as ordinary convolutions. What each layer appends is padded for tensor cores."""

    def __init__(self, chain: Any) -> None:
        super().__init__()
        widths = [chain.project.out_channels]
        self.norms, self.layers = nn.ModuleList(), nn.ModuleList()
        for layer in chain.layers:
            norm, reduce, grow = layer.norm1, layer.conv1, layer.conv2
            scale = norm.weight.float() * (norm.running_var.float() + norm.eps).rsqrt()
            mean, scale, shift = (pad_parts(row.float(), widths, 0) for row in (norm.running_mean, scale, norm.bias))
            self.norms.append(Constant(torch.stack([mean, torch.ones_like(mean), scale, shift])).to(mean.device))
            reduce.__class__ = grow.__class__ = Conv
            weight, bias = reduce.folded(layer.norm2)
            reduce.weight, reduce.bias = fixed(pad_parts(weight, widths, 1)), fixed(bias)
            grow.weight = fixed(pad_parts(grow.weight, [grow.out_channels], 0))
            self.layers.append(ConvSequence(reduce, nn.ReLU(), grow))
            widths.append(grow.out_channels)
        self.project = chain.project
        self.project.__class__, self.project.weight = Conv, fixed(pad_parts(self.project.weight, widths, 1))

    def forward(self, x: Tensor) -> Tensor:
        for norm, layer in zip(self.norms, self.layers, strict=True):
            mean, variance, scale, shift = norm.get_buffer("value")
            active = ops.conv_epilogue(x, norm=ops.FrozenNorm(mean, variance, scale, shift, 0.0), relu=True)
            x = torch.cat([x, layer(active)], 1)
        return self.project(x)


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
