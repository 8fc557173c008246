"""Works out a run's model and settings from a recipe and the user's overrides, and builds its first model."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import torch
from msgspec import Meta

from fastdet import models
from fastdet.data import Dataset
from fastdet.errors import FastdetError
from fastdet.evaluation.coco import COCO_CAP, detection_cap
from fastdet.fields import convert_all, field_types
from fastdet.models import Detector, DetectorConfig, Survey
from fastdet.models.checkpoint import saved_options
from fastdet.models.recipes import MOST_QUICK_IMAGES
from fastdet.models.registry import entry_of
from fastdet.training import distributed
from fastdet.training.crops import crops_of
from fastdet.training.pixel_range import fit_pixel_range
from fastdet.training.seeds import Draw, seed_for
from fastdet.training.settings import FREE_ON_RESUME, MAX_WORKERS, Settings
from fastdet.training.survey import large_size, passes_for, survey_of

_EPOCHS_PER_VIEW = 3  # in a quick run, which makes a view worth caching
_FEWEST_VAL_IMAGES = 5
_FITTED = ("quick", "full")  # the recipes that fit the model to the data
_Epochs = Annotated[float, Meta(gt=0, le=1e9)]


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

    def resumed(self, overrides: Mapping[str, Any], dataset: Dataset) -> "Plan":
        """This plan again. Overrides may repeat it, and change only what leaves the weights the same."""
        changes, options = split_overrides(self.model, overrides)
        changes = _with_steps(changes, self.settings.batch_size, len(crops_of(dataset, self.config.tile)))
        recorded = {**vars(self.config), **vars(self.settings)}
        for name, value in {**changes, **options}.items():
            if name not in FREE_ON_RESUME and value != recorded[name]:
                raise FastdetError(
                    f"the run has {name}={recorded[name]}, and --resume continues it exactly, so not with {value}. "
                    "To go on with other settings, start a new run with --weights set to this one's folder"
                )
        return replace(self, settings=replace(self.settings, **changes))


def make_plan(
    model: str | Detector,
    recipe: str | None,
    dataset: Dataset,
    overrides: Mapping[str, Any],
    weights: Detector | None,
    device: torch.device,
) -> Plan:
    """For a name, the recipe sets the model's options too. A detector that is already built keeps its own."""
    if recipe is None:
        if device.type == "cpu" and len(dataset) <= MOST_QUICK_IMAGES:
            quick = make_plan(model, "quick", dataset, overrides, weights, device)
            if len(crops_of(dataset, quick.config.tile)) <= MOST_QUICK_IMAGES:
                return quick
        recipe = "full"
    name = model.name if isinstance(model, Detector) else model
    recipes = entry_of(name).recipes
    if recipe not in (known := [*_FITTED, "paper", *recipes.paper_variants]):
        raise FastdetError(f"the recipe of {name} must be {', '.join(known[:-1])} or {known[-1]}, not {recipe!r}")
    changes, options = split_overrides(name, overrides)
    if isinstance(model, Detector):
        if odd := [key for key, value in options.items() if value != getattr(model.config, key)]:
            raise FastdetError(f"{odd[0]} is an option of the model: give it to create() or with_options()")
        config = model.config
    else:
        config = _configured(name, recipe, dataset, options, weights)
        if weights is None and not changes.get("pretrained", True):
            config = config.updated(recipes.from_scratch)
        config = config.updated(options if "pixel_range" in options else options | fit_pixel_range(dataset))
    samples = crops_of(dataset, config.tile)
    chosen = Settings(**{"workers": _default_workers(device), **_settings(name, recipe, config, samples, device)})
    if recipe == "quick" and config.tile and chosen.val_images:  # as much work as so many whole images would be
        val_images = chosen.val_images // passes_for(config, large_size(dataset))
        chosen = replace(chosen, val_images=max(val_images, _FEWEST_VAL_IMAGES))
    settings = _overridden(chosen, changes, len(samples), recipe)
    seen = settings.steps * settings.batch_size
    if recipe == "quick" and "views" not in changes:
        settings = replace(settings, views=max(2, seen // (len(samples) * _EPOCHS_PER_VIEW)))
    if recipe == "full" and "validations" not in changes:  # at most one an epoch
        settings = replace(settings, validations=min(settings.validations, max(1, seen // len(samples))))
    return Plan(name, recipe, config, settings)


def split_overrides(name: str, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The typed overrides of settings (and `epochs`), and those of the model's options."""
    option_types = field_types(type(models.configure(name)))
    values = convert_all(overrides, {**field_types(Settings), "epochs": _Epochs, **option_types})
    if "num_classes" in values:
        raise FastdetError("num_classes comes from the data set; choose its classes with --classes")
    options = {key: value for key, value in values.items() if key in option_types}
    return {key: value for key, value in values.items() if key not in options}, options


def _configured(
    name: str, recipe: str, dataset: Dataset, options: dict[str, Any], weights: Detector | None
) -> DetectorConfig:
    """The published model, or that of `weights`, for the set's classes. `quick` and `full` fit it to the set."""
    recipes = entry_of(name).recipes
    inherited = (
        {key: value for key, value in vars(weights.config).items() if key not in recipes.procedure} if weights else {}
    )
    config = models.configure(name, **{**inherited, "num_classes": len(dataset.class_names)})
    if recipe not in _FITTED:
        return config
    config = config.updated(recipes.quick_options if recipe == "quick" else recipes.full_options)
    keeps_heads = weights is not None and weights.class_names == dataset.class_names  # and so their scale and priors
    fit_size = recipes.fit_image_size if recipe == "quick" else recipes.fit_full_image_size

    def sizes(survey: Survey) -> dict[str, Any]:
        return {**({} if keeps_heads else fit_size(survey, options)), **options}

    config = config.updated(sizes(survey := survey_of(dataset)))
    if "tile" not in options and not (keeps_heads and config.tile):
        config = config.updated({"tile": recipes.fit_tile(config, survey)})
    if config.tile:
        dataset = crops_of(dataset, config.tile)
        config = config.updated(sizes(survey := survey_of(dataset)))
    if (cap := detection_cap(max(len(record.labels) for record in dataset.records))) > COCO_CAP:
        config = config.updated({key: max(cap * share, vars(config)[key]) for key, share in recipes.box_limits.items()})
    if keeps_heads:
        return config
    with torch.device("meta"):
        model = models.create(name, **vars(config))
    return config.updated(model.fit_priors(survey.resized_boxes(config).flip(1), survey.labels))


def _settings(name: str, recipe: str, config: DetectorConfig, samples: Dataset, device: torch.device) -> dict[str, Any]:
    recipes = entry_of(name).recipes
    if recipe == "quick":
        return recipes.quick_settings(config, survey_of(samples))
    if recipe == "full":
        return recipes.full_settings(config, len(samples), device, distributed.processes())
    return recipes.paper_settings(config, len(samples)) | recipes.paper_variants.get(recipe, {})


def _overridden(settings: Settings, changes: Mapping[str, Any], images: int, recipe: str) -> Settings:
    """Another length keeps the schedule's shape, and another batch size keeps the number of images seen."""
    sized = replace(settings, **{name: changes[name] for name in ("batch_size", "accumulate") if name in changes})
    if recipe in _FITTED and "batch_size" not in changes:  # grows to give every process and part an equal share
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
        changes["steps"] = math.ceil(changes.pop("epochs") * images / batch_size)
    return changes


def _default_workers(device: torch.device) -> int:
    """On a GPU, one for each core that the process may use, but for the one that launches the steps."""
    cores = len(os.sched_getaffinity(0)) // distributed.local_processes()
    return 1 if device.type == "cpu" else max(1, min(cores - 1, MAX_WORKERS))
