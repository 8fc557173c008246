"""Necks that turn a backbone's four maps into a pyramid of five levels, at strides 4 to 64."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.conv import Conv


def _linear_conv(inputs: int, outputs: int, kernel: int) -> Conv:
    """A convolution that no ReLU follows, and that so starts with a gain of one."""
    conv = Conv(inputs, outputs, kernel, padding=kernel // 2)
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="linear")
    return conv


class FPN(nn.Module):
    """The feature pyramid network: each map adds the upsampled one above it."""

    def __init__(self, inputs: Sequence[int], channels: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_linear_conv(width, channels, 1) for width in inputs)
        self.outputs = nn.ModuleList(_linear_conv(channels, channels, 3) for _ in inputs)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [conv(x) for conv, x in zip(self.laterals, maps, strict=True)]
        for index in reversed(range(len(maps) - 1)):
            maps[index].add_(F.interpolate(maps[index + 1], scale_factor=2.0))
        levels = [conv(x) for conv, x in zip(self.outputs, maps, strict=True)]
        return [*levels, F.max_pool2d(levels[-1], 1, stride=2)]


class HRFPN(nn.Module):
    """HRNet's neck: all branches joined at the finest resolution, then pooled down again."""

    def __init__(self, inputs: Sequence[int], channels: int) -> None:
        super().__init__()
        self.reduce = _linear_conv(sum(inputs), channels, 1)
        self.outputs = nn.ModuleList(_linear_conv(channels, channels, 3) for _ in range(5))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        # The 1×1 commutes with upsampling. Applied to each branch first, it needs an eighth of the multiply-adds, and
        # halves this step's time on a CPU.
        weights = self.reduce.weight.split([x.shape[1] for x in maps], 1)
        pooled = [F.conv2d(maps[0], weights[0], self.reduce.bias)]
        for x, weight in zip(maps[1:], weights[1:], strict=True):
            pooled[0].add_(ops.upsample_concat([F.conv2d(x, weight)], (maps[0].shape[2], maps[0].shape[3])))
        while len(pooled) < len(self.outputs):
            pooled.append(F.avg_pool2d(pooled[-1], 2))
        return [conv(x) for conv, x in zip(self.outputs, pooled, strict=True)]
