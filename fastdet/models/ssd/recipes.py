"""How the SSDs train."""

import math
from typing import Any, ClassVar

from fastdet.models.recipes import Recipes
from fastdet.models.ssd.ssd import SSDConfig

_SGD = {"batch_size": 32, "lr": 1e-3, "warmup_steps": 500, "augmentation": "ssd"}
_SSD_SCHEDULE = {"steps": 120_000, "drop_steps": (80_000, 100_000)}


class SSDRecipes(Recipes):
    quick_options: ClassVar = {"frozen_stages": 4}
    quick_optimizer: ClassVar = {"batch_size": 4, "lr": 1e-3, "backbone_lr_factor": 0.2}
    full_optimizer: ClassVar = {"batch_size": 8, "lr": 5e-4}
    box_limits: ClassVar = {"max_detections": 1, "top_k": 2}

    def paper_settings(self, config: SSDConfig, images: int) -> dict[str, Any]:
        return _SGD | _SSD_SCHEDULE


class AFERecipes(SSDRecipes):
    def paper_settings(self, config: SSDConfig, images: int) -> dict[str, Any]:
        warmup, *drops, steps = (math.ceil(epochs * images / 32) for epochs in (5, 150, 200, 250))
        return _SGD | {"steps": steps, "warmup_steps": warmup, "warmup_lr_factor": 4.0, "drop_steps": drops}


class RMFERecipes(SSDRecipes):
    paper_variants: ClassVar = {"paper-aerial": _SSD_SCHEDULE}

    def paper_settings(self, config: SSDConfig, images: int) -> dict[str, Any]:
        sgd = _SGD | {"lr": 3.5e-4}
        if config.size == 512:
            return sgd | {"steps": 160_000, "batch_size": 16, "drop_steps": (80_000, 120_000, 140_000)}
        return sgd | {"steps": 120_000, "drop_steps": (60_000, 80_000, 100_000)}
