"""The blocks that SSD and its two descendants put between the trunk and the heads."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.boxes import at_least_float
from fastdet.nn.conv import Conv, ConvSequence, conv_block
from fastdet.ops._library import layout_of


class L2Norm(nn.Module):
    """Scales each position's channels to unit length, then each channel by a learnt factor."""

    def __init__(self, channels: int, scale: float = 20.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), scale))

    def forward(self, x: Tensor) -> Tensor:
        return (F.normalize(at_least_float(x)) * self.weight[:, None, None]).to(x.dtype)


class AdjacentFusion(nn.Module):
    """AFE-SSD's fusion: halves the channels of two neighbouring maps and joins them at the finer resolution."""

    def __init__(self, shallow: int, deep: int) -> None:
        super().__init__()
        self.channels = shallow // 2 + deep // 2
        self.shallow = conv_block(shallow, shallow // 2, 3, norm=True)
        self.deep = conv_block(deep, deep // 2, 1, norm=True)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        return ops.upsample_concat([self.shallow(shallow), self.deep(deep)])


class ParallelDilatedConvs(nn.Module):
    """What AFE-SSD compares its MFEM with: one full-width branch per dilation, side by side."""

    def __init__(self, channels: int, dilations: Sequence[int] = (1, 2, 3)) -> None:
        super().__init__()
        self.branches = nn.ModuleList(conv_block(channels, channels, 3, dilation=d, norm=True) for d in dilations)
        self.project = Conv(channels * len(dilations), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(torch.cat([branch(x) for branch in self.branches], 1))


class EnhancedFeatureBlock(nn.Module):
    """RMFE-SSD's EFB: a bottleneck on a share of the channels, plus the input gated by its mean over channels."""

    def __init__(self, channels: int, split: float = 0.75) -> None:
        super().__init__()
        self.channels, self.width = channels, int(channels * split)
        narrow = self.width // 4
        expand = Conv(narrow, self.width, 1)
        nn.init.xavier_uniform_(expand.weight, gain=0.1)  # so that pretrained features pass almost undisturbed
        self.convs = ConvSequence(*conv_block(self.width, narrow, 1), *conv_block(narrow, narrow, 3), expand)

    def forward(self, x: Tensor) -> Tensor:
        convolved = self.convs(x[:, : self.width].contiguous(memory_format=layout_of(x)))
        return torch.addcmul(torch.cat([convolved, x[:, self.width :]], 1), x, x.mean(1, keepdim=True).sigmoid())


class ContextBlock(nn.Module):
    """RMFE-SSD's CFB: three branches that see 3, 5 and 7 cells, concatenated back to the input's width."""

    def __init__(self, channels: int, stacked: bool = True) -> None:
        super().__init__()
        narrow = channels // 4
        self.near = conv_block(channels, channels // 2, 3)
        self.reduce = conv_block(channels, narrow, 3)
        self.middle = conv_block(narrow, narrow, 3)
        kernels = (3, 3) if stacked else (5,)
        self.far = ConvSequence(*(layer for kernel in kernels for layer in conv_block(narrow, narrow, kernel)))

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        return torch.cat([self.near(x), self.middle(reduced), self.far(reduced)], 1)


class DeconvFusion(nn.Module):
    """RMFE-SSD's fusion: reduces two maps to one width, doubles the deeper one's size, and sums or joins them."""

    def __init__(self, shallow: int, deep: int, width: int = 512, concat: bool = False) -> None:
        super().__init__()
        self.concat = concat
        self.channels = 2 * width if concat else width
        self.shallow = conv_block(shallow, width, 1, norm=True, relu=False)
        self.deep = conv_block(deep, width, 1, norm=True, relu=False)
        self.upsample = nn.ConvTranspose2d(width, width, 3, stride=2, padding=1, bias=False)
        with torch.no_grad():  # starts as bilinear interpolation; random taps would print a checkerboard
            taps = torch.tensor([0.5, 1.0, 0.5])
            self.upsample.weight.copy_(torch.eye(width)[:, :, None, None] * taps[:, None] * taps)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        conv, norm = self.shallow
        deep = self.upsample(self.deep(deep), output_size=shallow.shape[2:])
        if self.concat:
            return torch.cat([conv(shallow, norm), deep], 1).relu_()
        return conv(shallow, norm, relu=True, residuals=[deep])
