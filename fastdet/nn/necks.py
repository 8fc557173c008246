"""Necks that turn a backbone's four maps into a pyramid of five levels, at strides 4 to 64."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.conv import Conv, takes_cpu_path
from fastdet.nn.streams import parallel_map, run_each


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
        merged: list[Tensor] = []
        for index in reversed(range(len(maps))):
            merged.insert(0, self.laterals[index](maps[index], residuals=merged[:1]))
        levels = run_each(self.outputs, merged)
        return [*levels, F.max_pool2d(levels[-1], 1, stride=2)]


class HRFPN(nn.Module):
    """HRNet's neck: all branches joined at the finest resolution, then pooled down again."""

    def __init__(self, inputs: Sequence[int], channels: int) -> None:
        super().__init__()
        self.reduce = _linear_conv(sum(inputs), channels, 1)
        self.outputs = nn.ModuleList(_linear_conv(channels, channels, 3) for _ in range(5))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        pooled = [self._reduce(maps)]
        while len(pooled) < len(self.outputs):
            pooled.append(F.avg_pool2d(pooled[-1], 2))
        return run_each(self.outputs, pooled)

    def _reduce(self, maps: list[Tensor]) -> Tensor:
        """The 1×1 commutes with upsampling. Applied to each branch first, it needs an eighth of the multiply-adds."""
        weights = self.reduce.weight.split([x.shape[1] for x in maps], 1)
        size = maps[0].shape[2], maps[0].shape[3]

        def term(index: int, bias: Tensor | None = None) -> Tensor:
            reduced = F.conv2d(maps[index], weights[index].contiguous(), bias)
            return ops.upsample_concat([reduced], size) if index else reduced

        if not takes_cpu_path(maps[0]):
            first, *others = parallel_map(term, range(len(maps)))
            return ops.conv_epilogue(first, self.reduce.bias, residuals=others)
        total = term(0, self.reduce.bias)
        for index in range(1, len(maps)):  # one at a time, which holds fewer full maps
            total.add_(term(index))
        return total
