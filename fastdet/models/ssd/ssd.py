"""SSD (Liu et al., 2016): VGG16, a few extra layers, and one convolution per map that predicts every prior."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.fields import Count, Positives
from fastdet.models.config import DetectorConfig, require_rising
from fastdet.models.detector import Detector
from fastdet.nn.backbones import VGG16
from fastdet.nn.boxes import BoxCoder, Candidates, Targets
from fastdet.nn.constant import Constant
from fastdet.nn.conv import Conv, ConvSequence, conv_block
from fastdet.nn.enhancement import L2Norm
from fastdet.nn.heads import MultiboxHead
from fastdet.nn.losses import Normalizer, multibox_loss
from fastdet.nn.priors import Shapes, Sizes, centred_boxes, fit_sizes, ssd_shapes, tile_boxes

_CHANNELS = (512, 1024, 512, 256, 256, 256, 256)
_CELLS = {300: (38, 19, 10, 5, 3, 1), 512: (64, 32, 16, 8, 4, 2, 1)}
_STEPS = {300: (8, 16, 32, 64, 100, 300), 512: (8, 16, 32, 64, 128, 256, 512)}
_EXTRAS = {300: [(3, 2, 1)] * 2 + [(3, 1, 0)] * 2, 512: [(3, 2, 1)] * 4 + [(4, 1, 1)]}  # kernel, stride, padding


@dataclass(frozen=True, kw_only=True)
class SSDConfig(DetectorConfig):
    detection_options = (*DetectorConfig.detection_options, "top_k")

    size: Literal[300, 512] = 300
    frozen_stages: Annotated[int, Meta(ge=0, le=6)] = 0  # 4 reaches conv4_3, 6 conv7
    prior_sizes: Positives = (30, 60, 111, 162, 213, 264, 315)  # one per map, and one to close the range
    prior_ratios: Positives = (2, 3)
    priors_per_cell: tuple[Count, ...] = (4, 6, 6, 6, 4, 4)  # two squares, and two boxes for each ratio used
    clip_priors: bool = False  # limits their sides to `size`
    top_k: Count = 400

    def __post_init__(self) -> None:
        super().__post_init__()
        maps, allowed = len(_CELLS[self.size]), range(2, 3 + 2 * len(self.prior_ratios), 2)
        require_rising("prior_sizes", self.prior_sizes, maps + 1)
        if len(self.priors_per_cell) != maps or any(count not in allowed for count in self.priors_per_cell):
            raise FastdetError(
                f"priors_per_cell must be {maps} numbers out of {list(allowed)}, got {self.priors_per_cell}"
            )

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        return self.size, self.size


class SSD(Detector):
    """A batch of another size than `config.size` is stretched to it; boxes stay in the batch's pixels."""

    config: SSDConfig
    coder = BoxCoder(0.1, 0.2, limit_shrink=False)

    def __init__(self, name: str, config: SSDConfig, pretrained_backbone: bool = False) -> None:
        super().__init__(name, config)
        self.top_k = config.top_k
        self.backbone = VGG16(pretrained_backbone)
        self.backbone.freeze(config.frozen_stages)
        self.extras = nn.ModuleList(
            _extra(_CHANNELS[index + 1], _CHANNELS[index + 2], *layer)
            for index, layer in enumerate(_EXTRAS[config.size])
        )
        channels = self._build_neck(list(_CHANNELS[: len(_CELLS[config.size])]))
        self.head = MultiboxHead(channels, config.priors_per_cell, config.num_classes)
        grids = zip(self._shapes(config.prior_sizes), _CELLS[config.size], _STEPS[config.size], strict=True)
        cells = [(torch.tensor(centred_boxes(shapes, step / 2), device="cpu"), n, step) for shapes, n, step in grids]
        self.priors = Constant(torch.cat([tile_boxes(boxes, n, n, step) for boxes, n, step in cells]))

    def _build_neck(self, channels: list[int]) -> list[int]:
        """Adds the layers between the trunk's maps and the head, and returns the widths that the head sees."""
        self.norm = L2Norm(channels[0])
        return channels

    def pyramid(self, maps: list[Tensor]) -> list[Tensor]:
        conv4_3, _, *deeper = self._trunk(maps)
        return [self.norm(conv4_3), *deeper]

    def fit_priors(self, box_sizes: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        steps = _STEPS[self.config.size]
        return {"prior_sizes": fit_sizes(self.config.prior_sizes, self._shapes, steps, box_sizes, labels)}

    def _trunk(self, maps: list[Tensor]) -> list[Tensor]:
        """conv4_3, conv5_3, conv7 and the extra maps."""
        for extra in self.extras:
            maps = [*maps, extra(maps[-1])]
        return maps

    def _shapes(self, sizes: Sizes) -> Shapes:
        shapes = ssd_shapes(sizes, self.config.prior_ratios, self.config.priors_per_cell)
        limit = self.config.size if self.config.clip_priors else torch.inf
        return [[(min(width, limit), min(height, limit)) for width, height in level] for level in shapes]

    def fit_pixels(self, pixels: Tensor) -> Tensor:
        size = self.config.size, self.config.size
        return pixels if pixels.shape[2:] == size else F.interpolate(pixels, size, mode="bilinear", antialias=True)

    def _priors_for(self, size: tuple[int, int]) -> Tensor:
        """Stretching the priors stretches the boxes, since deltas and IoU do not change with either axis's scale."""
        priors, side = self.priors.value, self.config.size
        if size == (side, side):
            return priors
        return torch.stack([priors[:, 0::2] * (size[1] / side), priors[:, 1::2] * (size[0] / side)], -1).flatten(1)

    def candidates(self, levels: list[Tensor], size: tuple[int, int], image_sizes: Tensor) -> Candidates:
        deltas, logits = self.head(levels)
        return Candidates(self._priors_for(size), deltas, logits, image_sizes)

    def losses(
        self, levels: list[Tensor], size: tuple[int, int], image_sizes: Tensor, targets: Targets, normalizer: Normalizer
    ) -> dict[str, Tensor]:
        deltas, logits = self.head(levels)
        return multibox_loss(deltas, logits, self._priors_for(size), targets, self.coder, normalizer)


def _extra(inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> ConvSequence:
    narrow = outputs // 2
    return ConvSequence(*conv_block(inputs, narrow, 1), Conv(narrow, outputs, kernel, stride, padding), nn.ReLU())
