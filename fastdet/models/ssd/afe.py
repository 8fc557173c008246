"""AFE-SSD (Jiang and Zhai, 2021): SSD whose first three maps are fused with their neighbours, then dilated."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from fastdet.fields import Positives
from fastdet.models.ssd.ssd import SSD, SSDConfig
from fastdet.nn.dilated_chain import DilatedConvChain
from fastdet.nn.enhancement import AdjacentFusion, ParallelDilatedConvs
from fastdet.nn.streams import parallel_map

_ENHANCED = 3


@dataclass(frozen=True, kw_only=True)
class AFESSDConfig(SSDConfig):
    prior_sizes: Positives = (45, 90, 135, 162, 213, 264, 315)
    fusion: bool = True
    mfem: Literal["dense", "parallel", "none"] = "dense"


class AFESSD(SSD):
    config: AFESSDConfig

    def _build_neck(self, channels: list[int]) -> list[int]:
        if self.config.fusion:
            fusions = [AdjacentFusion(shallow, deep) for shallow, deep in pairwise(channels[: _ENHANCED + 1])]
            self.fusions = nn.ModuleList(fusions)
            channels = [fusion.channels for fusion in fusions] + channels[_ENHANCED:]
        else:
            super()._build_neck(channels)
        mfem = {"dense": DilatedConvChain, "parallel": ParallelDilatedConvs, "none": nn.Identity}[self.config.mfem]
        self.mfems = nn.ModuleList(mfem(width) for width in channels[:_ENHANCED])
        return channels

    def pyramid(self, maps: list[Tensor]) -> list[Tensor]:
        def enhance(index: int) -> Tensor:
            return self.mfems[index](
                self.fusions[index](*maps[index : index + 2]) if self.config.fusion else maps[index]
            )

        if self.config.fusion:
            conv4_3, _, *deeper = self._trunk(maps)
            maps = [conv4_3, *deeper]
        else:
            maps = super().pyramid(maps)
        return parallel_map(enhance, range(_ENHANCED)) + maps[_ENHANCED:]
