"""Cascade R-CNN (Cai and Vasconcelos, 2018), and a variant with HRNet, CIoU and Soft-NMS (Zhang et al., 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.fields import Count, Fraction, Positive, Positives
from fastdet.models.config import DetectorConfig, Suppression, require_rising
from fastdet.models.detector import Detector
from fastdet.nn.backbones import HRNet, ResNet
from fastdet.nn.boxes import Candidates, Targets
from fastdet.nn.cascade import STAGES, CascadeHead
from fastdet.nn.losses import Normalizer
from fastdet.nn.necks import FPN, HRFPN
from fastdet.nn.priors import Shapes, Sizes, anchor_shapes, fit_sizes
from fastdet.nn.residual import HighResolutionModule
from fastdet.nn.rpn import RegionProposalNetwork
from fastdet.nn.timm_features import TimmFeatures, statistics_of

STRIDES = (4, 8, 16, 32, 64)
_FUSED = {"hrnet_w18": HRNet, "hrnet_w32": HRNet, "hrnet_w40": HRNet, "resnet50": ResNet}  # run on fastdet's own layers


@dataclass(frozen=True, kw_only=True)
class CascadeConfig(DetectorConfig):
    detection_options = (
        *DetectorConfig.detection_options,
        *("short_side", "long_side", "test_proposals", "level_proposals", "proposal_iou"),
    )

    num_classes: Count = 80
    backbone: str = "hrnet_w40"  # or any timm model. All but the papers' three HRNets get an FPN
    upsampling: Literal["nearest", "bilinear"] = "nearest"  # between HRNet's branches
    frozen_stages: Annotated[int, Meta(ge=0, le=4)] = 0
    frozen_bn: bool = True  # keeps the backbone's running statistics; its scales and shifts still train
    short_side: Count = 800
    long_side: Count = 1333
    neck_channels: Count = 256
    head_channels: Count = 1024
    anchor_sizes: Positives = (32, 64, 128, 256, 512)
    anchor_ratios: Positives = (0.5, 1, 2)  # height over width
    border_anchors: bool = False  # whether anchors that cross the image's edge train
    rpn_samples: Count = 256
    train_proposals: Count = 2000
    test_proposals: Count = 1000
    level_proposals: Annotated[int, Meta(ge=0, le=1_000_000)] = 0  # in detection, from each level; 0: test_proposals
    proposal_iou: Fraction = 0.7  # of the proposals' NMS in detection
    roi_samples: Count = 512
    box_loss: Literal["ciou", "smooth_l1"] = "ciou"
    ciou_weight: Positive = 10
    score_threshold: Fraction = 0.05
    nms: Suppression = "linear"
    nms_iou: Fraction = 0.5
    max_detections: Count = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rising("anchor_sizes", self.anchor_sizes, len(STRIDES))
        if self.upsampling != "nearest" and _FUSED.get(self.backbone) is not HRNet:
            hrnets = ", ".join(name for name, kind in _FUSED.items() if kind is HRNet)
            raise FastdetError(f"upsampling={self.upsampling} is for the backbones {hrnets}, not {self.backbone}")
        if self.short_side > self.long_side:
            raise FastdetError(f"short_side ({self.short_side}) must not exceed long_side ({self.long_side})")

    def updated(self, options: Mapping[str, Any]) -> "CascadeConfig":
        """Another backbone brings the `mean` and `std` of its weights, unless they are given."""
        config = super().updated(options)
        if config.backbone == self.backbone or config.backbone in _FUSED:
            return config
        return DetectorConfig.updated(config, {**statistics_of(config.backbone), **options})

    def largest_size(self) -> tuple[int, int]:
        return self.padded_size(self.short_side, self.long_side)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.short_side / min(height, width), self.long_side / max(height, width))
        return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """Multiples of the backbone's stride, and at least one cell of the coarsest level."""
        return max(64, (height + 31) // 32 * 32), max(64, (width + 31) // 32 * 32)


class CascadeRCNN(Detector):
    """Takes batches of any size, and pads them as `padded_size` says."""

    config: CascadeConfig
    coder = STAGES[-1].coder

    def __init__(self, name: str, config: CascadeConfig, pretrained_backbone: bool = False) -> None:
        super().__init__(name, config)
        self.backbone = _FUSED.get(config.backbone, TimmFeatures)(config.backbone, pretrained_backbone)
        self.backbone.freeze(config.frozen_stages, config.frozen_bn)
        for layer in self.backbone.modules():
            if isinstance(layer, HighResolutionModule):
                layer.bilinear = config.upsampling == "bilinear"
        neck = HRFPN if isinstance(self.backbone, HRNet) else FPN
        self.neck = neck(self.backbone.channels, config.neck_channels)
        self.rpn = RegionProposalNetwork(config.neck_channels, self._shapes(config.anchor_sizes), STRIDES)
        self.head = CascadeHead(config.neck_channels, config.head_channels, config.num_classes, STRIDES[:4])

    def pyramid(self, maps: list[Tensor]) -> list[Tensor]:
        return self.neck(maps)

    def fit_priors(self, box_sizes: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        return {"anchor_sizes": fit_sizes(self.config.anchor_sizes, self._shapes, STRIDES, box_sizes, labels)}

    def _shapes(self, sizes: Sizes) -> Shapes:
        return anchor_shapes(sizes, self.config.anchor_ratios)

    def fit_pixels(self, pixels: Tensor) -> Tensor:
        height, width = self.padded_size(pixels.shape[2], pixels.shape[3])
        if pixels.shape[2:] == (height, width):
            return pixels
        return F.pad(pixels, (0, width - pixels.shape[3], 0, height - pixels.shape[2]))

    def candidates(self, levels: list[Tensor], size: tuple[int, int], image_sizes: Tensor) -> Candidates:
        config = self.config
        proposals, valid = self.rpn.propose(
            levels, image_sizes, config.test_proposals, config.level_proposals, config.proposal_iou
        )
        return self.head(levels, proposals, valid, image_sizes)

    def losses(
        self, levels: list[Tensor], size: tuple[int, int], image_sizes: Tensor, targets: Targets, normalizer: Normalizer
    ) -> dict[str, Tensor]:
        config = self.config
        proposals, valid = self.rpn.propose(levels, image_sizes, config.train_proposals)
        ciou_weight = config.ciou_weight if config.box_loss == "ciou" else None
        return {
            **self.rpn.loss(levels, targets, image_sizes, config.rpn_samples, config.border_anchors, normalizer),
            **self.head.loss(
                levels, proposals, valid, targets, image_sizes, config.roi_samples, ciou_weight, normalizer
            ),
        }
