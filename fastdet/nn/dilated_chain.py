"""AFE-SSD's multi-scale feature extraction module."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fastdet.ops import ChainImplementation, ChainLayer, ChainNorm, dilated_conv_chain
from fastdet.ops.dilated_chain import FrozenChain


class DilatedConvChain(nn.Module):
    """Densely connected dilated layers, then a 1×1 convolution back to `channels`.

    The children are ordinary `BatchNorm2d` and `Conv2d` modules that hold the state and each norm's mode. One fused op
    reads them, so their own `forward` and hooks never run.

    Args:
        channels: The number of input and output channels.
        growth: The channels that each layer appends.
        bottleneck: The channels between a layer's 1×1 and 3×3 convolutions.
        dilations: The dilation of each layer.
        implementation: As for `fastdet.ops.dilated_conv_chain`.
    """

    _frozen: FrozenChain | None = None

    def __init__(
        self,
        channels: int,
        growth: int = 12,
        bottleneck: int = 48,
        dilations: Sequence[int] = (1, 2, 3),
        *,
        implementation: ChainImplementation = "auto",
    ) -> None:
        super().__init__()
        for name, size in (("channels", channels), ("growth", growth), ("bottleneck", bottleneck)):
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        if not dilations or min(dilations) < 1:
            raise ValueError(f"dilations must be one or more positive integers, got {dilations}")
        self.implementation = implementation
        self.layers = nn.ModuleList(
            _dense_layer(channels + index * growth, growth, bottleneck, dilation)
            for index, dilation in enumerate(dilations)
        )
        self.project = nn.Conv2d(channels + len(dilations) * growth, channels, 1)

    def freeze(self) -> None:
        """Packs and folds the weights once, for calls without gradients in their present dtype and on their device.

        Every norm must use its running statistics, and the weights must not change afterwards: `train()` undoes this.
        `implementation` may still change.
        """
        norms = [layer.get_submodule(name) for layer in self.layers for name in ("norm1", "norm2")]
        if not all(map(_uses_running_statistics, norms)):
            raise ValueError("DilatedConvChain.freeze needs running statistics in every norm, and eval mode")
        self._frozen = FrozenChain([_arguments(layer) for layer in self.layers], self.project.weight, self.project.bias)

    def train(self, mode: bool = True) -> "DilatedConvChain":
        """Sets the `mode` and returns the module. Training mode undoes `freeze`."""
        if mode:
            self._frozen = None
        return super().train(mode)

    def forward(self, input: Tensor) -> Tensor:
        """Maps a float `input`, `[B, channels, H, W]`, to the same shape and layout."""
        if self._frozen is not None and self._frozen.serves(input, self.implementation):
            return self._frozen(input, self.implementation)
        layers = [_arguments(layer) for layer in self.layers]
        return dilated_conv_chain(
            input, layers, self.project.weight, self.project.bias, implementation=self.implementation
        )


def _dense_layer(channels: int, growth: int, bottleneck: int, dilation: int) -> nn.Module:
    return nn.ModuleDict(
        {
            "norm1": nn.BatchNorm2d(channels),
            "conv1": nn.Conv2d(channels, bottleneck, 1, bias=False),
            "norm2": nn.BatchNorm2d(bottleneck),
            "conv2": nn.Conv2d(bottleneck, growth, 3, padding=dilation, dilation=dilation, bias=False),
        }
    )


def _arguments(layer: Any) -> ChainLayer:
    conv1, conv2 = layer.conv1, layer.conv2
    if conv1.bias is not None or conv2.bias is not None:
        raise ValueError("DilatedConvChain's inner convolutions take no bias: do not fold its norms into them")
    return ChainLayer(_step(layer.norm1), conv1.weight, _step(layer.norm2), conv2.weight, conv2.dilation[0])


def _uses_running_statistics(norm: Any) -> bool:
    # torchvision's and timm's FrozenBatchNorm2d have no mode and no momentum.
    return not hasattr(norm, "momentum") or (not norm.training and norm.running_mean is not None)


def _step(norm: Any) -> ChainNorm:
    """What `norm` would pass to `F.batch_norm` now. Like `norm` itself, this counts a training batch."""
    mean, variance = norm.running_mean, norm.running_var
    if _uses_running_statistics(norm):
        return ChainNorm(mean, variance, norm.weight, norm.bias, eps=norm.eps)
    if isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized() and dist.get_world_size(norm.process_group) > 1:
        raise ValueError("DilatedConvChain cannot share batch statistics between processes: keep its BatchNorm2d")
    if not norm.track_running_stats or mean is None:
        return ChainNorm(None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
    norm.num_batches_tracked.add_(1)
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    return ChainNorm(mean, variance, norm.weight, norm.bias, True, momentum, norm.eps)
