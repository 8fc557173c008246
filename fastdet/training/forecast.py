"""How long a run will take. It times the run's own first steps, so it costs next to nothing and changes no weight."""

import time
from statistics import fmean

from fastdet.data import Dataset
from fastdet.inference.batching import evaluating
from fastdet.training import distributed
from fastdet.training.batches import Batch
from fastdet.training.survey import passes_for, some_sizes
from fastdet.training.trainer import Trainer

# The steps that warm up, and the last that is timed. On a GPU the loader's head start must be used up first.
_CPU_STEPS, _GPU_STEPS = (1, 5), (20, 40)


class Forecast:
    """Times the steps up to `step`, which comes no later than the first validation."""

    def __init__(self, trainer: Trainer, images: int, val_set: Dataset, first_step: int) -> None:
        self._trainer, self._images, self._val_set = trainer, images, val_set
        settings, on_cpu = trainer.settings, trainer.model.device.type == "cpu"
        warm, last = (first_step + count for count in (_CPU_STEPS if on_cpu else _GPU_STEPS))
        self.step = next((step for step in range(first_step + 1, last) if settings.is_milestone(step)), last)
        self._warm = min(warm, self.step - 1)
        self._started = self._clock()

    def stepped(self, step: int) -> None:
        if step == self._warm:
            self._started = self._clock()

    def seconds_left(self, part: Batch) -> float:
        """To be called just after `step`, with a `part` of its batch."""
        settings, cache = self._trainer.settings, self._trainer.cache
        steps = settings.steps - self.step
        seconds = (self._clock() - self._started) / (self.step - self._warm) * steps
        if cache:
            images = steps * settings.batch_size // distributed.processes()
            seconds += cache.seconds_for(images, self._images * settings.views)
        if validations := settings.validations_by(settings.steps) - settings.validations_by(self.step - 1):
            seconds += validations * self._validation_seconds(part)
        return seconds

    def _validation_seconds(self, part: Batch) -> float:
        model, times = self._trainer.result, []
        with evaluating(model):
            for _ in range(1 if model.device.type == "cpu" else 2):  # a GPU's first call picks its kernels
                start = self._clock()
                model(part.images(), part.image_sizes)
                times.append(self._clock() - start)
        passes = len(self._val_set) * fmean(passes_for(model.config, size) for size in some_sizes(self._val_set))
        return times[-1] / len(part.pixels) * passes / distributed.processes()

    def _clock(self) -> float:
        """Waits for the device. It leaves out the frozen stages' time, which falls as their cache fills."""
        self._trainer.skipped.item()
        return time.perf_counter() - (self._trainer.cache.seconds if self._trainer.cache else 0)
