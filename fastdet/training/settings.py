"""Everything that decides how a run trains, apart from the model's own options."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from fastdet.data import AugmentationName
from fastdet.errors import FastdetError
from fastdet.fields import Fraction, check_fields

# These change how fast a run goes but not its weights, so a resumed run may differ in them.
FREE_ON_RESUME = frozenset({"workers", "save_seconds", "cache_gb", "scratch_gb"})
MAX_WORKERS = 256

_Steps = Annotated[int, Meta(ge=0, le=10**9)]
_Images = Annotated[int, Meta(ge=1, le=65536)]
_Factor = Annotated[float, Meta(ge=0, le=1000)]
_Amount = Annotated[float, Meta(ge=0, le=1e30)]


@dataclass(frozen=True)
class Settings:
    """One run's settings. `fastdet train --set NAME=VALUE` overrides any of them.

    Attributes:
        steps: The run's length, in optimiser steps.
        batch_size: Images per step, summed over all processes and accumulation passes.
        lr: The learning rate.
        accumulate: Gradient accumulation: the number of passes that each batch is split into.
        optimizer: `sgd` or `adamw`.
        backbone_lr_factor: Multiplies the learning rate of the pretrained layers.
        momentum: SGD's momentum, or AdamW's β₁.
        weight_decay: The weight decay. It is not applied to biases or normalisation scales.
        clip_norm: The norm to which the gradient is clipped. 0 turns clipping off.
        schedule: The learning rate's schedule: `cosine` decay, or `steps` for drops at `drop_steps`.
        warmup_steps: The number of steps of linear warm-up.
        warmup_lr_factor: The warm-up ends at this multiple of `lr`.
        drop_steps: The steps at which the `steps` schedule divides the learning rate by 10.
        pretrained: Starts the backbone from ImageNet weights.
        augmentation: A name that `fastdet.data.Augmentation` takes, or `custom` for a transform passed to `train`.
        views: The number of fixed augmented versions of each image, which the epochs cycle through. With 0, every epoch
            augments afresh.
        fog: The fraction of the training images that get synthetic fog.
        precision: `fp32`, `bf16`, `fp16`, or `auto`, which uses half precision only on tensor cores.
        seed: The random seed for the initial weights, the data order, the augmentation and the sampling.
        validations: The number of validations. They are evenly spaced, and the last is at the end of the run.
        val_images: The maximum number of images to validate on. 0 means all.
        workers: The number of data loader processes.
        save_seconds: The seconds between checkpoints. Each validation saves one too.
        cache_gb: The memory, in GB, for caching the frozen stages' outputs. It is used on a CPU when `views` is set.
        scratch_gb: The temporary disk space, in GB, for decoded images when training on tiles.
        average_decay: The decay of the weights' exponential moving average (EMA), which is then validated and saved in
            place of the weights. 0 turns it off.
        best_by: The validation score that picks the best checkpoint: `ap50` or `ap`.
    """

    steps: Annotated[int, Meta(ge=1, le=10**9)]
    batch_size: _Images
    lr: Annotated[float, Meta(gt=0, le=1e30)]
    accumulate: _Images = 1
    optimizer: Literal["sgd", "adamw"] = "sgd"
    backbone_lr_factor: _Factor = 1.0
    momentum: Annotated[float, Meta(ge=0, le=0.9999)] = 0.9
    weight_decay: _Factor = 5e-4
    clip_norm: _Amount = 0.0
    schedule: Literal["steps", "cosine"] = "steps"
    warmup_steps: _Steps = 0
    warmup_lr_factor: _Factor = 1.0
    drop_steps: tuple[int, ...] = ()
    pretrained: bool = True
    augmentation: Literal[AugmentationName, "custom"] = "flip"
    views: _Steps = 0
    fog: Fraction = 0.0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    validations: _Steps = 10
    val_images: _Steps = 0
    workers: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] = 1
    save_seconds: _Amount = 300.0
    cache_gb: _Amount = 3.0
    scratch_gb: _Amount = 20.0
    average_decay: Annotated[float, Meta(ge=0, le=0.99999)] = 0.0
    best_by: Literal["ap50", "ap"] = "ap50"

    def __post_init__(self) -> None:
        check_fields(self)

    def lr_at(self, step: int) -> float:
        """The learning rate of step number `step`, counted from 0."""
        if step < self.warmup_steps:
            return self.lr * self.warmup_lr_factor * (step + 1) / self.warmup_steps
        if self.schedule == "cosine":
            progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
            return self.lr * (1 + math.cos(math.pi * progress)) / 2
        return self.lr * 0.1 ** sum(step >= drop for drop in self.drop_steps)

    def validations_by(self, step: int) -> int:
        """How many validations have been due once `step` steps are done."""
        return min(step, step * self.validations // self.steps)

    def validates_after(self, step: int) -> bool:
        """Whether a validation is due once `step` steps are done."""
        return step > 0 and self.validations_by(step) > self.validations_by(step - 1)

    def is_milestone(self, step: int) -> bool:
        """Whether the run validates or ends once `step` steps are done."""
        return step == self.steps or self.validates_after(step)

    def images_per_pass(self, processes: int) -> int:
        """How many images each of `processes` sends through the model at once. An uneven share is an error."""
        if self.batch_size % (processes * self.accumulate):
            raise FastdetError(
                f"a batch of {self.batch_size} does not divide evenly among {processes} process(es) with "
                f"{self.accumulate} accumulated part(s) each; change --batch-size or --accumulate"
            )
        return self.batch_size // (processes * self.accumulate)
