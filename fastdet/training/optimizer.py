"""Applies gradients, unless they are not finite. The choice is made on the device, so a step never waits for it."""

import math
from typing import Any

import torch
from torch import Tensor

from fastdet.training.flat import FlatModel
from fastdet.training.settings import Settings

_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_DOUBLES_EVERY = 2000
# Adam's default 0.999 would remember the large first gradients for longer than a quick run lasts.
_ADAM_SQUARE_DECAY = 0.99


def group_of(settings: Settings, name: str, parameter: Tensor) -> tuple[float, float]:
    """The factor of a parameter's learning rate, and its weight decay."""
    lr_factor = settings.backbone_lr_factor if name.startswith("backbone.") else 1.0
    return lr_factor, settings.weight_decay if parameter.ndim > 1 else 0.0


class GuardedOptimizer:
    """Fused SGD or AdamW with the schedule, gradient clipping and fp16's loss scaling. Each group is one tensor.

    What changes from step to step is read from a tensor, so that a CUDA graph can replay `step`.
    """

    def __init__(self, flat: FlatModel, gradient: Tensor, settings: Settings, scale_loss: bool) -> None:
        self.settings, self.scale_loss, self._flat, self._gradient = settings, scale_loss, flat, gradient
        self.loss_scale = gradient.new_full((), _FIRST_LOSS_SCALE if scale_loss else 1.0, dtype=torch.float32)
        self._parts = {group: flat.weights[place] for group, place in flat.groups.items()}
        groups = [{"params": [part], "weight_decay": decay} for (_, decay), part in self._parts.items()]
        self._inner: Any
        if settings.optimizer == "sgd":
            self._inner = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
        else:
            betas = settings.momentum, _ADAM_SQUARE_DECAY
            self._inner = torch.optim.AdamW(groups, betas=betas, fused=True)
        # Left to itself, fused SGD keeps uninitialised momentum when its first step is skipped.
        kinds = ("momentum_buffer",) if settings.optimizer == "sgd" else ("exp_avg", "exp_avg_sq")
        self._moments = {kind: torch.zeros_like(gradient) for kind in kinds}
        self._steps = self.loss_scale.new_zeros(len(groups) * (settings.optimizer == "adamw"))
        for index, (part, place) in enumerate(zip(self._parts.values(), flat.groups.values(), strict=True)):
            part.grad = gradient[place]
            self._inner.state[part] = {kind: moment[place] for kind, moment in self._moments.items()}
            self._inner.state[part] |= {"step": self._steps[index]} if len(self._steps) else {}
        self.tensors = [self.loss_scale, self._steps, *self._moments.values()]

    def schedule_at(self, step: int) -> list[float]:
        """The factors of the loss scale after a good and a bad step, and each group's learning rate."""
        growth = 2.0 if (step + 1) % _LOSS_SCALE_DOUBLES_EVERY == 0 else 1.0
        return [growth, 0.5, *(self.settings.lr_at(step) * factor for factor, _ in self._parts)]

    def step(self, schedule: Tensor, loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Updates the weights if `loss` and every gradient are finite.

        Returns whether it did, 1.0 if it did not, and whether that outcome is one that a healthy run has.
        """
        growth, backoff, *rates = schedule
        norm = torch.linalg.vector_norm(self._gradient).float()
        applied = norm.add(loss, alpha=0) < math.inf  # zero times an infinite loss is NaN
        clip = self.settings.clip_norm
        # As for a GradScaler, the fused kernels divide by `grad_scale`, and do nothing if `found_inf` is 1.
        self._inner.grad_scale = torch.maximum(self.loss_scale, norm / clip) if clip else self.loss_scale
        self._inner.found_inf = skipped = torch.logical_not(applied, out=torch.empty_like(norm))
        for group, rate in zip(self._inner.param_groups, rates, strict=True):
            # The fused kernel is the same either way, but AdamW objects unless this says what is happening.
            group["lr"], group["capturable"] = rate, norm.is_cuda and torch.cuda.is_current_stream_capturing()
        self._inner.step()
        if not self.scale_loss:
            return applied, skipped, applied
        expected = self.loss_scale > skipped  # overflowing is how fp16 finds its scale, until that is down to 1
        self.loss_scale.mul_(torch.where(applied, growth, backoff)).clamp_(min=1)
        return applied, skipped, expected

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name: saving them and later copying into them restores the optimiser."""
        tensors, parameters = {"loss_scale": self.loss_scale}, self._flat.parameters
        for kind, moment in self._moments.items():
            tensors |= {f"{kind}/{name}": view for name, view in zip(parameters, self._flat.views(moment), strict=True)}
        for name, parameter in parameters.items() if len(self._steps) else ():
            tensors[f"step/{name}"] = self._inner.state[self._parts[group_of(self.settings, name, parameter)]]["step"]
        return tensors
