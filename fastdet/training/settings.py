"""Everything that decides how a run trains, apart from the model's own options."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from fastdet.data import AugmentationName
from fastdet.errors import FastdetError
from fastdet.fields import Fraction, check_fields

# These change how fast a run goes but not its weights, so a resumed run may differ in them.
FREE_ON_RESUME = frozenset({"workers", "save_seconds", "cache_gb"})

_Steps = Annotated[int, Interval(ge=0, le=10**9)]
_Images = Annotated[int, Interval(ge=1, le=65536)]
_Factor = Annotated[float, Interval(ge=0, le=1000)]
_Amount = Annotated[float, Interval(ge=0, le=1e30)]


@dataclass(frozen=True)
class Settings:
    """One run's settings. `fastdet train --set NAME=VALUE` overrides any of them."""

    steps: Annotated[int, Interval(ge=1, le=10**9)]
    batch_size: _Images  # images per optimiser step, over all processes and accumulated parts
    lr: Annotated[float, Interval(gt=0, le=1e30)]
    accumulate: _Images = 1
    optimizer: Literal["sgd", "adamw"] = "sgd"
    backbone_lr_factor: _Factor = 1.0
    momentum: Annotated[float, Interval(ge=0, le=0.9999)] = 0.9
    weight_decay: _Factor = 5e-4
    clip_norm: _Amount = 0.0  # 0: no clipping
    schedule: Literal["steps", "cosine"] = "steps"
    warmup_steps: _Steps = 0
    warmup_lr_factor: _Factor = 1.0  # the warm-up ends at this multiple of lr
    drop_steps: tuple[int, ...] = ()  # where the "steps" schedule divides by 10
    pretrained: bool = True
    augmentation: Literal[AugmentationName, "custom"] = "flip"  # "custom": a transform that was passed to `train`
    views: _Steps = 0  # augmented versions of each image, repeated in turn; 0: a new one every epoch
    fog: Fraction = 0.0  # share of the training images that get synthetic fog
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: Annotated[int, Interval(ge=0, le=2**63 - 1)] = 0
    validations: _Steps = 10  # evenly spaced, the last at the end
    val_images: _Steps = 0  # validate on at most so many; 0: all
    workers: Annotated[int, Interval(ge=0, le=256)] = 1
    save_seconds: _Amount = 300.0
    cache_gb: _Amount = 3.0

    def __post_init__(self) -> None:
        check_fields(self)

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
