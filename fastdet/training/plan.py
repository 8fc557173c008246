"""Works out a run's model and settings from a recipe and the user's overrides, and builds its first model."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from fastdet import models
from fastdet.data import Dataset
from fastdet.errors import FastdetError
from fastdet.models import Detector, DetectorConfig
from fastdet.training import distributed, recipes
from fastdet.training.checkpoint import saved_options
from fastdet.training.fields import convert_all, field_types
from fastdet.training.seeds import Draw, seed_for
from fastdet.training.settings import FREE_ON_RESUME, Settings

# Options that say how to train or suppress. Weights do not depend on them, so fine-tuning does not inherit them.
_PROCEDURE = frozenset(
    {"frozen_stages", "frozen_bn", "box_loss", "ciou_weight", "nms", "border_anchors"}
    | {"rpn_samples", "roi_samples", "train_proposals", "test_proposals", "level_proposals", "pixel_range"}
)
_NOTHING_FROZEN = {"frozen_stages": 0, "frozen_bn": False}


@dataclass(frozen=True)
class Plan:
    model: str
    recipe: str
    config: DetectorConfig
    settings: Settings

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Plan":
        settings = Settings(**convert_all(record["settings"], field_types(Settings)))
        config = models.configure(record["model"], **saved_options(record["config"]))
        return cls(record["model"], record["recipe"], config, settings)

    def build(self, class_names: list[str], weights: Detector | None) -> Detector:
        """The model at step 0."""
        torch.manual_seed(seed_for(self.settings.seed, Draw.WEIGHTS))
        if weights:
            return weights.with_options(**vars(self.config), class_names=class_names)
        pretrained = self.settings.pretrained
        return models.create(self.model, pretrained_backbone=pretrained, class_names=class_names, **vars(self.config))

    def resumed(self, overrides: Mapping[str, Any], images: int) -> "Plan":
        """This plan again. Overrides may repeat it, and change only what leaves the weights the same."""
        changes, options = split_overrides(self.model, overrides)
        changes = _with_steps(changes, self.settings.batch_size, images)
        recorded = {**vars(self.config), **vars(self.settings)}
        for name, value in {**changes, **options}.items():
            if name not in FREE_ON_RESUME and value != recorded[name]:
                raise FastdetError(
                    f"the run has {name}={recorded[name]}, and --resume continues it exactly, so not with {value}. "
                    "To go on with other settings, start a new run with --weights set to this one's folder"
                )
        return replace(self, settings=replace(self.settings, **changes))


def make_plan(
    name: str,
    recipe: str,
    dataset: Dataset,
    overrides: Mapping[str, Any],
    weights: Detector | None,
    device: torch.device,
) -> Plan:
    if recipe not in ("quick", "paper"):
        raise FastdetError(f"the recipe must be quick or paper, not {recipe!r}")
    changes, options = split_overrides(name, overrides)
    config = models.configure(name, num_classes=len(dataset.class_names))
    if weights:
        inherited = {key: value for key, value in vars(weights.config).items() if key not in _PROCEDURE}
        config = config.updated({**inherited, "num_classes": config.num_classes})
    pretrained = weights is not None or changes.get("pretrained", True)
    if recipe == "paper":
        settings = recipes.paper_settings(name, len(dataset))
    else:
        config = config.updated(recipes.quick_options(config))
        config = config.updated(recipes.fit_detections(config, dataset))
        if not weights or weights.class_names != dataset.class_names:  # heads that are kept keep their priors
            config = _fitted(name, config, dataset, options)
        settings = recipes.quick_settings(config.updated(options), dataset)
    if not pretrained:
        config = config.updated({key: value for key, value in _NOTHING_FROZEN.items() if key in vars(config)})
    settings = _overridden(replace(settings, workers=_default_workers(device)), changes, len(dataset), recipe)
    if recipe == "quick" and "views" not in changes:
        settings = replace(settings, views=recipes.quick_views(settings, len(dataset)))
    return Plan(name, recipe, config.updated(options), settings)


def split_overrides(name: str, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The typed overrides of settings (and `epochs`), and those of the model's options."""
    option_types = field_types(type(models.configure(name)))
    values = convert_all(overrides, {**field_types(Settings), "epochs": float, **option_types})
    if "num_classes" in values:
        raise FastdetError("num_classes comes from the data set; choose its classes with --classes")
    options = {key: value for key, value in values.items() if key in option_types}
    return {key: value for key, value in values.items() if key not in options}, options


def _fitted(name: str, config: DetectorConfig, dataset: Dataset, options: Mapping[str, Any]) -> DetectorConfig:
    size = recipes.fit_image_size(config, dataset)
    if size and "short_side" in options:
        size["long_side"] = options["short_side"] * 5 // 3
    config = config.updated({**size, **options})
    return config.updated(recipes.fit_priors(name, config, dataset))


def _overridden(settings: Settings, changes: Mapping[str, Any], images: int, recipe: str) -> Settings:
    """Another length keeps the schedule's shape, and another batch size keeps the number of images seen."""
    sized = replace(settings, **{name: changes[name] for name in ("batch_size", "accumulate") if name in changes})
    if recipe == "quick" and "batch_size" not in changes:  # grows to give every process and part an equal share
        parts = distributed.processes() * sized.accumulate
        sized = replace(sized, batch_size=parts * math.ceil(sized.batch_size / parts))
    changes = _with_steps(changes, sized.batch_size, images)
    sized = replace(
        sized, steps=changes.get("steps", math.ceil(settings.steps * settings.batch_size / sized.batch_size))
    )
    warmup, *drops = (
        round(step * sized.steps / settings.steps) for step in (settings.warmup_steps, *settings.drop_steps)
    )
    return Settings(**{**asdict(sized), "warmup_steps": warmup, "drop_steps": tuple(drops), **changes})


def _with_steps(changes: Mapping[str, Any], batch_size: int, images: int) -> dict[str, Any]:
    changes = dict(changes)
    if "epochs" in changes:
        if "steps" in changes:
            raise FastdetError("give either steps or epochs")
        if not 0 < changes["epochs"] <= 1e9:
            raise FastdetError(f"epochs must be above 0 and at most 1e9, not {changes['epochs']}")
        changes["steps"] = math.ceil(changes.pop("epochs") * images / batch_size)
    return changes


def _default_workers(device: torch.device) -> int:
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return 1 if device.type == "cpu" else max(1, min(8, cores))
