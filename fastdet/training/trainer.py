"""One training step: forward, backward and update, with static shapes and without waiting for the device."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.devices import fastest_dtype, has_graphs, preferred_layout
from fastdet.errors import FastdetError
from fastdet.models import Detector, Frozen, Targets
from fastdet.nn.conv import takes_cpu_path
from fastdet.training import distributed
from fastdet.training.average import WeightAverage
from fastdet.training.batches import Batch
from fastdet.training.flat import FlatModel, Gradients
from fastdet.training.frozen_cache import FrozenCache
from fastdet.training.optimizer import GuardedOptimizer, group_of
from fastdet.training.replay import CheckedGraphs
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


class Inputs(NamedTuple):
    """The arguments of one pass through the model."""

    images: Tensor | Frozen
    image_sizes: Tensor
    targets: Targets


class Trainer:
    """Trains `model`. `result` is what gets validated and saved: the average of its weights, or else itself.

    Until `release`, the tensors of both are views of a few long ones, so neither model may be moved or cast.
    """

    def __init__(
        self, model: Detector, settings: Settings, note: Callable[[str], None] = warnings.warn, graphs: bool = True
    ) -> None:
        self.model, self.settings, device = model.train(), settings, model.device
        self.dtype = _DTYPES[choose_precision(settings.precision, device)]
        layout = model.layout or preferred_layout(device, self.dtype)
        layout = torch.contiguous_format if takes_cpu_path(model.mean.value) else layout
        flatten = partial(FlatModel, group_of=partial(group_of, settings), layout=layout)
        distributed.copy_from_first(list(model.state_dict().values()))
        self._average = WeightAverage(model, settings.average_decay, flatten) if settings.average_decay else None
        self.result = self._average.model if self._average else model
        self._flat = flat = flatten(model)
        self._gradients = Gradients(model, flat, self.dtype)
        gradient = self._gradients.values
        self._sum = torch.zeros_like(gradient) if settings.accumulate > 1 else gradient
        self.optimizer = GuardedOptimizer(flat, self._sum, settings, scale_loss=self.dtype == torch.float16)
        self.skipped = torch.zeros((), device=device)  # steps that changed nothing
        self.strikes = torch.zeros((), device=device)  # recent diverged steps
        self._strike = torch.tensor([-_FORGIVEN_PER_GOOD_STEP, 1.0], device=device)  # for a good and a bad step
        self._loss = torch.zeros((), device=device)  # the sum of this step's earlier passes
        self._statistics = [tensor for tensor in (flat.statistics, flat.counters) if len(tensor)]
        self._backup = [torch.zeros_like(tensor) for tensor in self._statistics]
        self._names: list[str] = []
        cached = settings.views > 0 and model.backbone.frozen_stages > 0 and device.type == "cpu"
        self.cache = FrozenCache(model, settings.cache_gb) if cached else None
        self.graphs: CheckedGraphs | None = None
        if graphs and model.capturable and has_graphs(device) and distributed.processes() == 1:
            state = [flat.values, flat.counters, self._sum, self.skipped, self.strikes, self._loss, *self._backup]
            state += [*self.optimizer.tensors, *map(model.get_buffer, flat.other_buffers)]
            self.graphs = CheckedGraphs(device, state + (self._average.tensors if self._average else []), note)

    def step(self, step: int, parts: Sequence[Batch | Inputs]) -> dict[str, Tensor]:
        """Trains on one batch and returns its losses. If anything is not finite, the model stays as it was."""
        values = [self._average.weight_at(step) if self._average else 0.0, *self.optimizer.schedule_at(step)]
        schedule = torch.tensor(values, device="cpu", pin_memory=self.model.device.type == "cuda")
        seed, passes = partial(torch.manual_seed, seed_for(self.settings.seed, Draw.SAMPLING, step)), []
        for index, part in enumerate(parts):
            images, sizes, targets = self._inputs(part)
            run = _Pass(self, first=index == 0, last=index == len(parts) - 1)
            if self.graphs is None:
                seed()
                passes += run(images, sizes, *targets, schedule.to(self.model.device, non_blocking=True))
            else:
                passes += self.graphs(run, (images, sizes, *targets, schedule), seed)  # type: ignore[arg-type]
        terms = distributed.average(torch.stack(passes).mean(0) if len(passes) > 1 else passes[0])
        return dict(zip(["total", *self._names], terms, strict=True))

    @torch.no_grad()
    def loss_of(self, step: int, part: Batch) -> float:
        """The loss that the weights have as they are. Nothing changes."""
        before = [tensor.clone() for tensor in self._statistics]
        torch.manual_seed(seed_for(self.settings.seed, Draw.SAMPLING, step))
        total = torch.stack(self._terms(self._inputs(part))).sum()
        for tensor, old in zip(self._statistics, before, strict=True):
            tensor.copy_(old)
        return float(distributed.average(total))

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with those of `result`, make up a run's state."""
        weights = self._average.state() if self._average else {}
        return {"skipped": self.skipped, "strikes": self.strikes, **self.optimizer.state(), **weights}

    def share_result(self) -> None:
        """Batch statistics are each process's own. This gives every `result` those of the first."""
        distributed.copy_from_first(self._average.tensors if self._average else self._statistics)

    def release(self) -> None:
        """Ends the training, and gives the models' tensors memory of their own again."""
        self.graphs = None
        for flat in (self._flat, *([self._average.flat] if self._average else [])):
            flat.release()

    def _inputs(self, part: Batch | Inputs) -> Inputs:
        if isinstance(part, Inputs):
            return part
        return Inputs(self.cache(part) if self.cache else part.images(), part.image_sizes, part.targets)

    def _terms(self, inputs: Inputs) -> list[Tensor]:
        device, is_half = self.model.device.type, self.dtype != torch.float32
        # A cached cast would be made outside a graph and read inside it.
        with torch.autocast(device, self.dtype, enabled=is_half, cache_enabled=False):
            losses = self._gradients.forward(*inputs, normalizer=_shared_divisor)
        self._names = list(losses)
        return list(losses.values())

    def _pass(self, inputs: Inputs, schedule: Tensor, first: bool, last: bool) -> Tensor:
        """Adds a part's gradient to the step's, and after the last one updates. Returns the loss and its terms."""
        if first:
            for backup, tensor in zip(self._backup, self._statistics, strict=True):
                backup.copy_(tensor)
        scale, parts = self.optimizer.loss_scale, self.settings.accumulate
        with torch.enable_grad():
            terms = self._terms(inputs)
            self._gradients.backward(terms, scale if parts == 1 else scale / parts)
        losses = torch.stack([terms[0], *terms]).detach()
        loss = torch.sum(losses[1:], 0, out=losses[0])
        if len(self._flat.statistics):  # a variance can overflow while the loss stays finite
            loss.add_(torch.linalg.vector_norm(self._flat.statistics, math.inf), alpha=0)
        if parts > 1:
            for total, term in ((self._sum, self._gradients.values), (self._loss, loss / parts)):
                total.copy_(term) if first else total.add_(term)
        if last:
            self._update(schedule, self._loss if parts > 1 else loss)
        return losses

    def _update(self, schedule: Tensor, loss: Tensor) -> None:
        if distributed.processes() > 1:
            distributed.average(self._sum)
            loss = distributed.average(loss.clone())
        applied, skipped, expected = self.optimizer.step(schedule[1:], loss)
        for backup, tensor in zip(self._backup, self._statistics, strict=True):
            torch.where(applied, tensor, backup, out=tensor)
        if self._average:
            self._average.update(self._flat, schedule[0])
        forgiven, strike = self._strike
        self.strikes.add_(torch.where((loss < EXPLODED_LOSS) & expected, forgiven, strike)).clamp_(min=0)
        self.skipped.add_(skipped)


class _Pass(NamedTuple):
    """A function of tensors alone, as a CUDA graph needs. Equal ones share a graph."""

    trainer: Trainer
    first: bool
    last: bool

    def __call__(self, images: Any, image_sizes: Tensor, *rest: Tensor) -> list[Tensor]:
        *targets, schedule = rest
        return [self.trainer._pass(Inputs(images, image_sizes, Targets(*targets)), schedule, self.first, self.last)]


def _shared_divisor(count: Tensor) -> Tensor:
    """Averaging the processes' gradients then divides by the whole batch's count, as one process would."""
    return distributed.average(count.float()).clamp(min=1 / distributed.processes())
