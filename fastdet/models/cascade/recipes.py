"""How the cascades train."""

import math
from typing import Any, ClassVar

from fastdet.models.cascade.network import CascadeConfig
from fastdet.models.recipes import SMALL_BOX, Recipes, Survey

_QUICK_SIDES, _FULL_SIDES = (256, 512), (384, 800)  # the range of the images' short side
_FULL_SMALL_BOX = 32  # the published model's smallest anchor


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
    full_options: ClassVar = {"frozen_stages": 0, "border_anchors": True}
    full_optimizer: ClassVar = {"lr": 1e-4}
    full_epochs = 12
    box_limits: ClassVar = {"max_detections": 1, "train_proposals": 2, "test_proposals": 2}

    def paper_settings(self, config: CascadeConfig, images: int) -> dict[str, Any]:
        epoch, *drops, steps = (math.ceil(epochs * images / 2) for epochs in (1, 8, 11, 12))
        schedule = {"steps": steps, "warmup_steps": min(500, epoch), "drop_steps": drops}
        return {"batch_size": 2, "lr": 1.25e-3, "weight_decay": 1e-4, **schedule}

    def cost(self, config: CascadeConfig) -> float:
        return (config.short_side / _QUICK_SIDES[0]) ** 2

    def fit_image_size(self, survey: Survey, options: dict[str, Any]) -> dict[str, Any]:
        """The smallest size at which the small objects are still easy to see."""
        useful = min(SMALL_BOX / _small_share(survey), float(survey.image_sizes.amin(1).median()))
        return _sides(useful, _QUICK_SIDES, options)

    def fit_full_image_size(self, survey: Survey, options: dict[str, Any]) -> dict[str, Any]:
        return _sides(_FULL_SMALL_BOX / _small_share(survey), _FULL_SIDES, options)


def _small_share(survey: Survey) -> float:
    """The share of its image's short side that the smallest tenth of the boxes reaches."""
    return survey.quantile(survey.box_sizes.prod(1).sqrt() / survey.image_sizes.amin(1), 0.1)


def _sides(wanted: float, limits: tuple[int, int], options: dict[str, Any]) -> dict[str, Any]:
    if "short_side" in options:
        return {"long_side": options["short_side"] * 5 // 3}
    short_side = 32 * round(min(max(wanted, limits[0]), limits[1]) / 32)
    return {"short_side": short_side, "long_side": 32 * round(short_side * 5 / 3 / 32)}
