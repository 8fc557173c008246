"""timm's residual blocks and HRNet modules, on the same layers and names, with one pass after each convolution."""

from typing import Any

from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.conv import Conv, ConvSequence
from fastdet.nn.streams import parallel_map, run_each


class ResidualBlock(nn.Module):
    """A basic or a bottleneck block."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.depth = 3 if hasattr(block, "conv3") else 2
        for name in (f"{kind}{step + 1}" for step in range(self.depth) for kind in ("conv", "bn")):
            self.add_module(name, adopt(block.get_submodule(name)))
        self.downsample = adopt(block.downsample) if isinstance(block.downsample, nn.Module) else nn.Identity()

    def steps(self) -> list[tuple[Conv, nn.BatchNorm2d]]:
        return [(getattr(self, f"conv{step + 1}"), getattr(self, f"bn{step + 1}")) for step in range(self.depth)]

    def forward(self, input: Tensor) -> Tensor:
        output = input
        for step, (conv, norm) in enumerate(self.steps(), 1):
            output = conv(output, norm, relu=True, residuals=[self.downsample(input)] if step == self.depth else [])
        return output


class HighResolutionModule(nn.Module):
    """Runs each branch's blocks, then adds to every branch a path from each of the others.

    A coarser branch is upsampled to the nearest value, as for the ImageNet weights, unless `bilinear` is set.
    """

    bilinear = False

    def __init__(self, module: Any) -> None:
        super().__init__()
        for path in (path for paths in module.fuse_layers for path in paths):
            if isinstance(path, nn.Sequential) and isinstance(path[-1], nn.Upsample):
                del path[-1]  # the epilogue upsamples as it adds
        self.branches: Any = adopt(module.branches)
        self.fuse_layers: Any = adopt(module.fuse_layers)
        self.biases: nn.ParameterList | None = None  # one for each branch, once folding has taken them from its paths

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = run_each(self.branches, maps)
        return parallel_map(lambda index: self._fuse(index, maps), range(len(self.fuse_layers)))

    def _fuse(self, index: int, maps: list[Tensor]) -> Tensor:
        others = [path(maps[source]) for source, path in enumerate(self.fuse_layers[index]) if source != index]
        if self.bilinear:
            others[index:] = [ops.upsample_concat([other], maps[index].shape[2:]) for other in others[index:]]
        bias = None if self.biases is None else self.biases[index]
        return ops.conv_epilogue(maps[index], bias, residuals=others, relu=True)


def adopt(layer: nn.Module) -> nn.Module:
    """Turns timm's convolutions, sequences and blocks into ours, with their weights and names."""
    from timm.models import hrnet, resnet

    if isinstance(layer, resnet.BasicBlock | resnet.Bottleneck):
        return ResidualBlock(layer)
    if isinstance(layer, hrnet.HighResolutionModule):
        return HighResolutionModule(layer)
    for name, child in list(layer.named_children()):
        setattr(layer, name, adopt(child))
    layer.__class__ = {nn.Conv2d: Conv, nn.Sequential: ConvSequence}.get(type(layer), type(layer))
    return layer
