"""How the cascades train."""

import math
from typing import Any, ClassVar

import torch

from fastdet.models.cascade.network import CascadeConfig
from fastdet.models.recipes import Recipes, Survey

# A quick run shrinks the images until the smallest tenth of the boxes is this large, or the short side this long.
_SMALL_BOX, _SHORT_SIDES = 18, (256, 512)


class CascadeRecipes(Recipes):
    procedure = Recipes.procedure.union(
        ("frozen_bn", "box_loss", "ciou_weight", "border_anchors", "rpn_samples", "roi_samples"),
        ("train_proposals", "test_proposals", "level_proposals"),
    )
    from_scratch: ClassVar = {"frozen_stages": 0, "frozen_bn": False}
    quick_options: ClassVar = {
        "frozen_stages": 2,
        "train_proposals": 300,
        "test_proposals": 300,
        "roi_samples": 96,
        "border_anchors": True,
    }
    quick_optimizer: ClassVar = {"batch_size": 2, "lr": 3e-4, "backbone_lr_factor": 0.4}
    boxes_per_class = 6000
    box_limits: ClassVar = {"max_detections": 1, "train_proposals": 2, "test_proposals": 2}

    def paper_settings(self, config: CascadeConfig, images: int) -> dict[str, Any]:
        epoch, *drops, steps = (math.ceil(epochs * images / 2) for epochs in (1, 8, 11, 12))
        schedule = {"steps": steps, "warmup_steps": min(500, epoch), "drop_steps": drops}
        return {"batch_size": 2, "lr": 1.25e-3, "weight_decay": 1e-4, **schedule}

    def cost(self, config: CascadeConfig) -> float:
        return (config.short_side / _SHORT_SIDES[0]) ** 2

    def fit_image_size(self, survey: Survey, options: dict[str, Any]) -> dict[str, Any]:
        """The smallest size at which the small objects are still easy to see."""
        if "short_side" in options:
            return {"long_side": options["short_side"] * 5 // 3}
        shares = survey.box_sizes.prod(1).sqrt() / survey.image_sizes.amin(1)
        order = shares.argsort()
        weights = (1 / survey.labels.bincount()[survey.labels])[order].cumsum(0)  # each class counts alike, as in mAP
        small = float(shares[order[torch.searchsorted(weights, weights[-1] / 10)]])
        useful = min(_SMALL_BOX / small, float(survey.image_sizes.amin(1).median()))
        short_side = 32 * round(min(max(useful, _SHORT_SIDES[0]), _SHORT_SIDES[1]) / 32)
        return {"short_side": short_side, "long_side": 32 * round(short_side * 5 / 3 / 32)}
