"""SSD and its two descendants."""

from typing import Any

from fastdet.models.registry import register
from fastdet.models.ssd.afe import AFESSD, AFESSDConfig
from fastdet.models.ssd.recipes import AFERecipes, RMFERecipes, SSDRecipes
from fastdet.models.ssd.rmfe import RMFESSD, RMFESSDConfig
from fastdet.models.ssd.ssd import SSD, SSDConfig

_LARGE: dict[str, Any] = {"size": 512, "prior_sizes": (35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.6)}

register("ssd300", SSD, SSDConfig(), SSDRecipes())
register("ssd512", SSD, SSDConfig(**_LARGE, priors_per_cell=(4, 6, 6, 6, 6, 4, 4)), SSDRecipes())
register("afe-ssd300", AFESSD, AFESSDConfig(), AFERecipes())
register("rmfe-ssd300", RMFESSD, RMFESSDConfig(), RMFERecipes())
register("rmfe-ssd512", RMFESSD, RMFESSDConfig(**_LARGE, priors_per_cell=(6, 6, 6, 6, 6, 4, 4)), RMFERecipes())
