"""A run's plan in words."""

from typing import Any

from fastdet.training.plan import Plan


def describe(plan: Plan, machine: dict[str, Any], images: int, samples: int, val_images: int, val_total: int) -> str:
    """`samples` are the training `images`, or their tiles. The run validates on `val_images` of `val_total`."""
    config, settings = plan.config, plan.settings
    unit = "tiles" if config.tile else "images"
    epochs = settings.steps * settings.batch_size / samples
    device = machine["device"] + (f" × {machine['processes']}" if machine["processes"] > 1 else "")
    lines = [f"Plan: {plan.model} by the {plan.recipe} recipe ({device}, {machine['precision']})"]
    if config.tile:
        lines.append(f"{samples:,} tiles of {config.tile} pixels from {images:,} images; --set tile=0 turns tiles off")
    lines.append(
        f"{settings.steps:,} steps of {settings.batch_size} {unit}, which is {epochs:.3g} epochs; "
        f"{settings.optimizer} at {settings.lr:g}"
    )
    frozen = f"{config.frozen_stages} frozen stage(s)" if config.frozen_stages else "no frozen stage"
    views = f"in {settings.views} fixed view(s)" if settings.views else "drawn afresh each time"
    augmentation = f"augmentation {settings.augmentation}" + (f", {views}" if settings.augmentation != "none" else "")
    lines.append("; ".join([frozen, augmentation, *(["weights averaged"] if settings.average_decay else [])]))
    if validations := settings.validations_by(settings.steps):
        share = f"all {val_total:,}" if val_images == val_total else f"{val_images:,} of {val_total:,}"
        lines.append(f"{validations} validation(s) on {share} images; the best is chosen by {settings.best_by.upper()}")
    if plan.recipe == "quick" and epochs < 1:
        lines.append(f"some {unit} are never seen; --recipe full trains on all")
    elif plan.recipe == "full" and machine["device"].endswith("CPU"):
        lines.append("--recipe quick gives a first result far sooner")
    return "\n  ".join(lines)
