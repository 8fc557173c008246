"""RMFE-SSD (Jia, Peng and Dai): SSD with a residual block on every map, two fusions, and attention on both."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor, nn

from fastdet.fields import Count
from fastdet.models.ssd.ssd import SSD, SSDConfig
from fastdet.nn.attention import Attention, attention
from fastdet.nn.enhancement import ContextBlock, DeconvFusion, EnhancedFeatureBlock
from fastdet.nn.streams import parallel_map, run_each


@dataclass(frozen=True, kw_only=True)
class RMFESSDConfig(SSDConfig):
    priors_per_cell: tuple[Count, ...] = (6, 6, 6, 6, 4, 4)
    efb: bool = True
    efb_split: Annotated[float, Meta(ge=0.125, le=1)] = 0.75  # the share of the channels that is convolved
    fusion: Literal["sum", "concat", "none"] = "sum"  # "none" leaves the CFBs out too
    cfb: Literal["stacked", "5x5", "none"] = "stacked"  # its widest branch: two 3×3, or one 5×5
    attention: Attention = "dab"


class RMFESSD(SSD):
    config: RMFESSDConfig

    def _build_neck(self, channels: list[int]) -> list[int]:
        config = self.config
        inputs = channels if config.fusion == "none" else [channels[0], self.backbone.channels[1], *channels[1:]]
        self.efbs = nn.ModuleList(
            EnhancedFeatureBlock(c, config.efb_split) if config.efb else nn.Identity() for c in inputs
        )
        if config.fusion == "none":
            super()._build_neck(channels)
        else:
            cfb = nn.Identity if config.cfb == "none" else ContextBlock
            self.cfbs = nn.ModuleList(cfb(width, stacked=config.cfb == "stacked") for width in inputs[:4])
            fusions = [DeconvFusion(inputs[i], inputs[i + 1], concat=config.fusion == "concat") for i in (0, 2)]
            self.fusions = nn.ModuleList(fusions)
            channels = [fusion.channels for fusion in fusions] + channels[2:]
        self.attentions = nn.ModuleList(attention(config.attention, width) for width in channels[:2])
        return channels

    def pyramid(self, maps: list[Tensor]) -> list[Tensor]:
        if self.config.fusion == "none":
            levels = run_each(self.efbs, super().pyramid(maps))
        else:
            maps = run_each(self.efbs, self._trunk(maps))
            context = run_each(self.cfbs, maps[:4])  # conv4_3, conv5_3, conv7 and conv8_2
            levels = parallel_map(lambda i: self.fusions[i](*context[2 * i : 2 * i + 2]), range(2)) + maps[3:]
        if levels[0].shape[0] == 0:  # timm's attentions cannot reshape an empty batch
            return levels
        return run_each(self.attentions, levels[:2]) + levels[2:]
