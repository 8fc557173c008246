"""Applies gradients, unless they are not finite. The choice is made on the device, so a step never waits for it."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdet.training.settings import Settings

_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_DOUBLES_EVERY = 2000
# Adam's default 0.999 would remember the large first gradients for longer than a quick run lasts.
_ADAM_SQUARE_DECAY = 0.99


class GuardedOptimizer:
    """Fused SGD or AdamW with the schedule, gradient clipping and fp16's loss scaling."""

    def __init__(self, model: nn.Module, settings: Settings, scale_loss: bool) -> None:
        self.settings = settings
        self.scale_loss = scale_loss
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        device = next(model.parameters()).device
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if scale_loss else 1.0, device=device)
        self._scaler = torch.amp.GradScaler(device.type)
        self._scaler.scale(self.loss_scale)  # puts its state on the device
        groups = self._groups()
        self._inner: Any
        if settings.optimizer == "sgd":
            self._inner = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
        else:
            self._inner = torch.optim.AdamW(groups, betas=(settings.momentum, _ADAM_SQUARE_DECAY), fused=True)
        for parameter in self.parameters.values():
            self._inner.state[parameter] = self._first_state(parameter)

    def step(self, step: int, healthy: Tensor) -> Tensor:
        """Updates the weights if `healthy` holds and every gradient is finite, and returns whether it did."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / self.loss_scale
        applied = healthy & norm.isfinite()
        excess = (norm / self.settings.clip_norm).clamp(min=1) if self.settings.clip_norm else 1.0
        for group in self._inner.param_groups:
            group["lr"] = self.settings.lr_at(step) * group["lr_factor"]
        # The scaler has the fused kernels divide by its scale, and skip a step that has a gradient which is not finite.
        gradients[-1].masked_fill_(~applied, torch.nan)
        self._scaler.update(self.loss_scale * excess)
        self._scaler.step(self._inner)
        self._inner.zero_grad()
        if self.scale_loss:
            growth = 2.0 if (step + 1) % _LOSS_SCALE_DOUBLES_EVERY == 0 else 1.0
            self.loss_scale.mul_(torch.where(applied, growth, 0.5)).clamp_(min=1)
        return applied

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name: saving them and later copying into them restores the optimiser."""
        tensors = {"loss_scale": self.loss_scale}
        for name, parameter in self.parameters.items():
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in self._inner.state[parameter].items()}
        return tensors

    def _groups(self) -> list[dict[str, Any]]:
        members: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            lr_factor = self.settings.backbone_lr_factor if name.startswith("backbone.") else 1.0
            decay = self.settings.weight_decay if parameter.ndim > 1 else 0.0
            members.setdefault((lr_factor, decay), []).append(parameter)
        return [{"params": group, "lr_factor": key[0], "weight_decay": key[1]} for key, group in members.items()]

    def _first_state(self, parameter: Tensor) -> dict[str, Tensor]:
        # Left to itself, fused SGD keeps uninitialised momentum when its first step is skipped.
        if self.settings.optimizer == "sgd":
            return {"momentum_buffer": torch.zeros_like(parameter)}
        moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
        return {"step": parameter.new_zeros(()), **moments}
