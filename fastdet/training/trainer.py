"""One training step: forward, backward and update, with static shapes and without waiting for the device."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastdet.devices import fastest_dtype
from fastdet.errors import FastdetError
from fastdet.models import Detector
from fastdet.training import distributed
from fastdet.training.average import WeightAverage
from fastdet.training.batches import Batch
from fastdet.training.frozen_cache import FrozenCache
from fastdet.training.optimizer import GuardedOptimizer
from fastdet.training.seeds import Draw, seed_for
from fastdet.training.settings import Settings

EXPLODED_LOSS = 1e4  # an untrained detector's is below 100
_FORGIVEN_PER_GOOD_STEP = 0.25
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(precision: str, device: torch.device) -> str:
    """`auto` is half precision only where tensor cores make it faster."""
    if precision == "auto":
        return next(name for name, dtype in _DTYPES.items() if dtype == fastest_dtype(device))
    if precision == "bf16" and device.type == "cuda" and fastest_dtype(device) != torch.bfloat16:
        raise FastdetError("this GPU has no bf16; use --precision auto")
    return precision


class Trainer:
    """Trains `model`. `result` is what gets validated and saved: the average of its weights, or else itself."""

    def __init__(self, model: Detector, settings: Settings) -> None:
        self.model, self.settings = model.train(), settings
        self.dtype = _DTYPES[choose_precision(settings.precision, model.device)]
        self.optimizer = GuardedOptimizer(model, settings, scale_loss=self.dtype == torch.float16)
        self.skipped = torch.zeros((), device=model.device)  # steps that changed nothing
        self.strikes = torch.zeros((), device=model.device)  # recent diverged steps
        norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) and layer.training]
        self.statistics = [buffer for norm in norms for buffer in norm.buffers()]
        cached = settings.views > 0 and model.backbone.frozen_stages > 0 and model.device.type == "cpu"
        self.cache = FrozenCache(model, settings.cache_gb) if cached else None
        self._inputs = self.cache or Batch.images
        self._average = WeightAverage(model, settings.average_decay) if settings.average_decay else None
        self.result = self._average.model if self._average else model
        self._rehearse = distributed.processes() > 1
        self._shared: Any = DistributedDataParallel(model) if distributed.processes() > 1 else model

    def step(self, step: int, parts: list[Batch]) -> dict[str, Tensor]:
        """Trains on one batch and returns its losses. If anything is not finite, the model stays as it was."""
        before = [buffer.clone() for buffer in self.statistics]
        if self._rehearse:
            self._settle_buckets(step, parts[0], before)
        passes = [self._backward(step, part, last=part is parts[-1]) for part in parts]
        terms = torch.stack([torch.stack(list(losses.values())).detach() for losses in passes]).mean(0)
        finite = [buffer.isfinite().all() for buffer in self.statistics if buffer.is_floating_point()]
        if finite:  # a variance can overflow while the loss stays finite
            terms = torch.where(torch.stack(finite).all(), terms, torch.nan)
        total = distributed.average(terms).sum()
        expected_overflow = self.optimizer.loss_scale > 1  # is how fp16 finds its scale
        applied = self.optimizer.step(step, total.isfinite())
        for buffer, old in zip(self.statistics, before, strict=True):
            buffer.copy_(torch.where(applied, buffer, old))
        if self._average:
            self._average.update(step)
        sound = (total < EXPLODED_LOSS) & (applied | expected_overflow)
        self.strikes.add_(torch.where(sound, -_FORGIVEN_PER_GOOD_STEP, 1.0)).clamp_(min=0)
        self.skipped.add_(~applied)
        return {"total": total, **dict(zip(passes[0], terms, strict=True))}

    @torch.no_grad()
    def loss_of(self, step: int, part: Batch) -> float:
        """The loss that the weights have as they are. Nothing changes."""
        before = [buffer.clone() for buffer in self.statistics]
        torch.manual_seed(seed_for(self.settings.seed, Draw.SAMPLING, step))
        total = torch.stack(list(self._losses(self.model, part).values())).sum()
        for buffer, old in zip(self.statistics, before, strict=True):
            buffer.copy_(old)
        return float(distributed.average(total))

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with those of `result`, make up a run's state."""
        weights = self._average.state() if self._average else {}
        return {"skipped": self.skipped, "strikes": self.strikes, **self.optimizer.state(), **weights}

    def share_result(self) -> None:
        """Batch statistics are each process's own. This gives every `result` those of the first."""
        distributed.copy_from_first(self._average.tensors if self._average else self.statistics)

    def _settle_buckets(self, step: int, part: Batch, statistics: list[Tensor]) -> None:
        """DDP regroups the gradients after its first pass, which changes their rounding. So that pass is discarded."""
        self._backward(step, part, last=True)
        self.model.zero_grad()
        for buffer, old in zip(self.statistics, statistics, strict=True):
            buffer.copy_(old)
        self._rehearse = False

    def _backward(self, step: int, part: Batch, last: bool) -> dict[str, Tensor]:
        torch.manual_seed(seed_for(self.settings.seed, Draw.SAMPLING, step))
        with nullcontext() if last or distributed.processes() == 1 else self._shared.no_sync():
            losses = self._losses(self._shared, part)
            (sum(losses.values()) * self.optimizer.loss_scale / self.settings.accumulate).backward()
        return losses

    def _losses(self, model: nn.Module, part: Batch) -> dict[str, Tensor]:
        with torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return model(self._inputs(part), part.image_sizes, part.targets, normalizer=_shared_divisor)


def _shared_divisor(count: Tensor) -> Tensor:
    """Averaging the processes' gradients then divides by the whole batch's count, as one process would."""
    return distributed.average(count.float()).clamp(min=1 / distributed.processes())
