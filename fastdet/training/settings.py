"""Everything that decides how a run trains, apart from the model's own options."""

import math
from dataclasses import dataclass
from typing import Literal

from fastdet.data import AugmentationName
from fastdet.errors import FastdetError

# These change how fast a run goes but not its weights, so a resumed run may differ in them.
FREE_ON_RESUME = frozenset({"workers", "save_seconds", "cache_gb"})

_RANGES: dict[str, tuple[float, float]] = {
    "steps": (1, 1e9),
    "batch_size": (1, 65536),
    "accumulate": (1, 65536),
    "lr": (0, 1e30),
    "backbone_lr_factor": (0, 1e3),
    "momentum": (0, 0.9999),
    "weight_decay": (0, 1e3),
    "clip_norm": (0, 1e30),
    "warmup_steps": (0, 1e9),
    "warmup_lr_factor": (0, 1e3),
    "views": (0, 1e9),
    "fog": (0, 1),
    "seed": (0, 2**63 - 1),
    "validations": (0, 1e9),
    "val_images": (0, 1e9),
    "workers": (0, 256),
    "save_seconds": (0, math.inf),
    "cache_gb": (0, math.inf),
}


@dataclass(frozen=True)
class Settings:
    """One run's settings. `fastdet train --set NAME=VALUE` overrides any of them."""

    steps: int
    batch_size: int  # images per optimiser step, over all processes and accumulated parts
    lr: float
    accumulate: int = 1
    optimizer: Literal["sgd", "adamw"] = "sgd"
    backbone_lr_factor: float = 1.0
    momentum: float = 0.9
    weight_decay: float = 5e-4
    clip_norm: float = 0.0  # 0: no clipping
    schedule: Literal["steps", "cosine"] = "steps"
    warmup_steps: int = 0
    warmup_lr_factor: float = 1.0  # the warm-up ends at this multiple of lr
    drop_steps: tuple[int, ...] = ()  # where the "steps" schedule divides by 10
    pretrained: bool = True
    augmentation: AugmentationName = "flip"
    views: int = 0  # augmented versions of each image, repeated in turn; 0: a new one every epoch
    fog: float = 0.0  # share of the training images that get synthetic fog
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: int = 0
    validations: int = 10  # evenly spaced, the last at the end
    val_images: int = 0  # validate on at most so many; 0: all
    workers: int = 1
    save_seconds: float = 300.0
    cache_gb: float = 3.0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if not low <= getattr(self, name) <= high:
                raise FastdetError(f"{name} must be between {low:g} and {high:g}, not {getattr(self, name)}")
        if self.lr == 0:
            raise FastdetError("lr must be above 0")

    def lr_at(self, step: int) -> float:
        """The learning rate of the step that follows `step` finished ones."""
        if step < self.warmup_steps:
            return self.lr * self.warmup_lr_factor * (step + 1) / self.warmup_steps
        if self.schedule == "cosine":
            progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
            return self.lr * (1 + math.cos(math.pi * progress)) / 2
        return self.lr * 0.1 ** sum(step >= drop for drop in self.drop_steps)

    def validates_after(self, step: int) -> bool:
        return step > 0 and step * self.validations // self.steps > (step - 1) * self.validations // self.steps

    def images_per_pass(self, processes: int) -> int:
        """How many images one process sends through the model at once."""
        if self.batch_size % (processes * self.accumulate):
            raise FastdetError(
                f"a batch of {self.batch_size} does not divide evenly among {processes} process(es) with "
                f"{self.accumulate} accumulated part(s) each; change --batch-size or --accumulate"
            )
        return self.batch_size // (processes * self.accumulate)
