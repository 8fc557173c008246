"""VGG16, ResNet and HRNet as a series of stages, the first few of which can be frozen and run on their own."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.nn.conv import Conv, ConvSequence, conv_block, run_fused
from fastdet.nn.residual import ResidualBlock, adopt

_IMAGENET_WEIGHTS = {
    "vgg16": "vgg16.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "hrnet_w18": "hrnet_w18.ms_aug_in1k",
    "hrnet_w32": "hrnet_w32.ms_in1k",
    "hrnet_w40": "hrnet_w40.ms_in1k",
}


class Backbone(nn.Module):
    """A network in stages, the first few of which can be frozen and run on their own.

    Each stage takes the list of maps that the one before returned. The first takes `[pixels]`. A subclass sets
    `stage_layers` and defines `run_stage`.

    Attributes:
        channels: The number of channels in each of the last stage's maps.
        stage_layers: For each stage, the names of the children that make it up.
        has_branches: Whether every stage recomputes all of its maps, as HRNet's do.
    """

    channels: tuple[int, ...]
    stage_layers: tuple[tuple[str, ...], ...]
    has_branches = False  # whether every stage recomputes all of its maps, as HRNet's do
    frozen_stages = 0
    frozen_bn = False

    def run_stage(self, index: int, maps: list[Tensor]) -> list[Tensor]:
        """Runs stage `index`, from 0, on the previous stage's `maps`. Each map is `[B, C, h, w]`, finest first."""
        raise NotImplementedError

    def forward(self, maps: list[Tensor], start: int = 0, stop: int | None = None) -> list[Tensor]:
        """Runs some of the stages, by default all.

        Args:
            maps: What the stage before `start` returned, or `[pixels]` of `[B, 3, H, W]`.
            start: The first stage to run, from 0.
            stop: The first stage not to run.

        Returns:
            The last stage's maps, each `[B, C, h, w]`, finest first.
        """
        for index in range(start, len(self.stage_layers) if stop is None else stop):
            maps = self.run_stage(index, maps)
        return maps

    def freeze(self, stages: int, batch_norm: bool = False) -> None:
        """Freezes the first `stages` stages and, with `batch_norm`, the running statistics of the others."""
        self.frozen_stages, self.frozen_bn = stages, batch_norm
        self.requires_grad_(True)
        for layer in self._frozen_layers():
            layer.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        """Sets the `mode` and returns the backbone. Frozen layers stay in eval mode."""
        super().train(mode)
        for layer in self.children() if self.frozen_bn else self._frozen_layers():
            layer.eval()
        return self

    def _frozen_layers(self) -> list[nn.Module]:
        return [self.get_submodule(name) for stage in self.stage_layers[: self.frozen_stages] for name in stage]


class Stages(Backbone):
    """A backbone of modules, the `stages`, that run one after another. It returns the output of each."""

    def __init__(self, *stages: nn.Module) -> None:
        super().__init__()
        self.stage_layers = tuple((f"stage{number}",) for number in range(1, len(stages) + 1))
        for (name,), stage in zip(self.stage_layers, stages, strict=True):
            self.add_module(name, stage)

    def run_stage(self, index: int, maps: list[Tensor]) -> list[Tensor]:
        """Runs stage `index` on the last of `maps`, and returns `maps` with its output appended."""
        return [*(maps if index else []), getattr(self, f"stage{index + 1}")(maps[-1])]


class VGG16(Backbone):
    """VGG16 as SSD alters it. Returns conv4_3, conv5_3 and conv7; the sixth stage is conv6 and conv7."""

    channels = (512, 512, 1024)
    stage_layers = tuple((f"stage{number}",) for number in range(1, 7))

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.stage1 = _vgg_stage([], 3, 64, 2)
        self.stage2 = _vgg_stage([nn.MaxPool2d(2)], 64, 128, 2)
        self.stage3 = _vgg_stage([nn.MaxPool2d(2)], 128, 256, 3)
        self.stage4 = _vgg_stage([nn.MaxPool2d(2, ceil_mode=True)], 256, 512, 3)
        self.stage5 = _vgg_stage([nn.MaxPool2d(2)], 512, 512, 3)
        conv6, conv7 = conv_block(512, 1024, 3, dilation=6), conv_block(1024, 1024, 1)
        self.stage6 = ConvSequence(nn.MaxPool2d(3, 1, 1), *conv6, *conv7)
        if pretrained:
            self._load(from_timm("vgg16", pretrained))

    def forward(self, maps: list[Tensor], start: int = 0, stop: int | None = None) -> list[Tensor]:
        """Up to conv4_3 the stages run as one, so that each pool joins the convolution before it."""
        joined = 4 if stop is None else min(stop, 4)
        layers = [layer for index in range(start, joined) for layer in getattr(self, f"stage{index + 1}")]
        return super().forward([run_fused(layers, maps[-1])] if layers else maps, max(start, joined), stop)

    def run_stage(self, index: int, maps: list[Tensor]) -> list[Tensor]:
        kept = maps if index > 3 else []
        return [*kept, getattr(self, f"stage{index + 1}")(maps[-1])]

    @torch.no_grad()
    def _load(self, classifier: Any) -> None:
        """Copies the 13 convolutions, and subsamples conv6 and conv7 from the two fully connected layers.

        The weights that remain are scaled up by the share left out, or conv7 would be too faint to learn from.
        """
        fc6, fc7 = classifier.pre_logits.fc1, classifier.pre_logits.fc2
        sources = [(layer.weight, layer.bias) for layer in classifier.features if isinstance(layer, nn.Conv2d)]
        sources += [(fc6.weight[::4, :, ::3, ::3] * 49 / 9, fc6.bias[::4]), (fc7.weight[::4, ::4] * 4, fc7.bias[::4])]
        convs = [layer for layer in self.modules() if isinstance(layer, Conv)]
        for conv, (weight, bias) in zip(convs, sources, strict=True):
            conv.load_state_dict({"weight": weight, "bias": bias})


def _vgg_stage(pool: list[nn.Module], inputs: int, width: int, depth: int) -> ConvSequence:
    convs = [layer for channels in [inputs] + [width] * (depth - 1) for layer in conv_block(channels, width, 3)]
    return ConvSequence(*pool, *convs)


class TimmBackbone(Backbone):
    """Takes over a timm network's layers, under timm's names, and runs them fused."""

    def __init__(self, network: Any, pretrained: bool) -> None:
        super().__init__()
        for name in (name for stage in self.stage_layers for name in stage):
            self.add_module(name, adopt(getattr(network, name)))
        if not pretrained:
            self._initialize()

    def _initialize(self) -> None:
        """Keeps activations near unit size even with frozen statistics, under which timm's HRNet overflows fp16."""
        for name, layer in self.named_modules():
            if isinstance(layer, Conv):
                layer.reset_parameters()
            elif isinstance(layer, ResidualBlock):
                nn.init.constant_(layer.steps()[-1][1].weight, 0.2)
            elif isinstance(layer, nn.BatchNorm2d) and "fuse_layers" in name:
                nn.init.constant_(layer.weight, 0.2)


class ResNet(TimmBackbone):
    """Returns the maps at strides 4, 8, 16 and 32. The stem belongs to the first stage."""

    stage_layers = (("conv1", "bn1", "maxpool", "layer1"), ("layer2",), ("layer3",), ("layer4",))
    conv1: Conv
    bn1: nn.Module
    maxpool: nn.Module
    layer1: nn.Module

    def __init__(self, name: str, pretrained: bool = False) -> None:
        network = from_timm(name, pretrained)
        super().__init__(network, pretrained)
        self.channels = tuple(info["num_chs"] for info in network.feature_info[1:])

    def run_stage(self, index: int, maps: list[Tensor]) -> list[Tensor]:
        if index == 0:
            return [self.layer1(self.maxpool(self.conv1(maps[0], self.bn1, relu=True)))]
        return [*maps, getattr(self, f"layer{index + 1}")(maps[-1])]


class HRNet(TimmBackbone):
    """Returns the four branches, at strides 4, 8, 16 and 32. The stem belongs to the first stage."""

    has_branches = True
    stage_layers = (
        ("conv1", "bn1", "conv2", "bn2", "layer1"),
        ("transition1", "stage2"),
        ("transition2", "stage3"),
        ("transition3", "stage4"),
    )
    conv1: Conv
    bn1: nn.Module
    conv2: Conv
    bn2: nn.Module
    layer1: nn.Module

    def __init__(self, name: str, pretrained: bool = False) -> None:
        # The classifier's layers are dropped either way, but timm warns of every weight that it has no layer for.
        network = from_timm(name, pretrained, head="classification" if pretrained else "")
        self.channels = tuple(network.stage4_cfg["num_channels"])
        super().__init__(network, pretrained)

    def run_stage(self, index: int, maps: list[Tensor]) -> list[Tensor]:
        if index == 0:
            return [self.layer1(self.conv2(self.conv1(maps[0], self.bn1, relu=True), self.bn2, relu=True))]
        transitions, stage = (getattr(self, name) for name in self.stage_layers[index])
        return stage([layer(x) for layer, x in zip(transitions, [*maps, maps[-1]], strict=True)])


def from_timm(name: str, pretrained: bool, **options: Any) -> Any:
    import timm  # takes seconds, and an SSD loaded from a checkpoint never needs it

    name = _IMAGENET_WEIGHTS.get(name, name)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except (OSError, RuntimeError) as error:
        if not pretrained:
            raise
        raise FastdetError(f"could not get the ImageNet weights timm/{name}: {error}") from error
