"""The loop of a run: steps, checkpoints and validation, in an order that survives being killed anywhere."""

import math
import time
from contextlib import closing
from pathlib import Path
from threading import Event

import torch
from torch import Tensor

from fastdet.data import Dataset
from fastdet.errors import FastdetError
from fastdet.models.checkpoint import save_model
from fastdet.training import distributed
from fastdet.training.batches import Batch, Batches
from fastdet.training.folder import RunFolder
from fastdet.training.forecast import Forecast
from fastdet.training.images import Seen
from fastdet.training.loader_watch import LoaderWatch
from fastdet.training.reporter import Reporter
from fastdet.training.survey import large_size
from fastdet.training.trainer import EXPLODED_LOSS, Trainer
from fastdet.training.validation import validate

_GPU_STEPS_PER_REPORT = 20  # reading a loss makes the host wait for the device
_MAX_STRIKES = 10
_HOPELESS_LAST_LOSS = 1e3


class Loop:
    """Writes `last`, then validates, then writes `best`, then the score. A resumed run redoes what has no score."""

    def __init__(
        self,
        trainer: Trainer,
        batches: Batches,
        val_set: Dataset,
        folder: RunFolder,
        reporter: Reporter,
        stop: Event,
        seen: Seen,
    ) -> None:
        self.trainer, self.model, self.settings = trainer, trainer.model, trainer.settings
        self.batches, self.val_set, self.folder, self.reporter, self.stop = batches, val_set, folder, reporter, stop
        dataset = batches.dataset
        self.facts = {"category_ids": dataset.category_ids, "trained_size": large_size(dataset), **seen.for_header()}
        self.scores = distributed.on_first(folder.read_scores)
        self.saved_at = time.monotonic()
        self.skipped = int(trainer.skipped)

    def run(self, first_step: int) -> None:
        from fastdet.training.curves import Curves  # loading a checkpoint imports this module, and needs no TensorBoard

        settings = self.settings
        self.curves = distributed.on_first(lambda: Curves(self.folder.path, first_step + 1))
        self.reporter.started(first_step, settings)
        if settings.validates_after(first_step) and all(score["step"] != first_step for score in self.scores):
            self._validate(first_step)
        report_every = 1 if self.model.device.type == "cpu" else _GPU_STEPS_PER_REPORT
        forecast = Forecast(self.trainer, len(self.batches.dataset), self.val_set, first_step)
        watch = LoaderWatch(self.model.device, settings.workers, self.reporter.note)
        with closing(self.batches.load(first_step, self.model.device)) as batches:
            for step, parts in enumerate(batches, first_step + 1):
                watch.arrived()
                losses = self.trainer.step(step - 1, parts)
                forecast.stepped(step)
                if step == forecast.step:
                    self.reporter.timed(forecast.seconds_left(parts[0]))
                milestone = settings.is_milestone(step)
                if milestone or step % report_every == 0:
                    self._report(step, losses)
                    if milestone:
                        self._require_sound(step, parts[0])
                    self._checkpoint(step, milestone)
                watch.asking()

    def _report(self, step: int, losses: dict[str, Tensor]) -> None:
        values = {name: float(value) for name, value in losses.items()}
        self.reporter.stepped(step, values)
        scalars = {f"loss/{name}": value for name, value in values.items() if math.isfinite(value)}
        self._plot(step, {**scalars, "lr": self.settings.lr_at(step - 1)})
        skipped = int(self.trainer.skipped)
        if (
            self.trainer.strikes >= min(_MAX_STRIKES, max(2, self.settings.steps // 2))
            or skipped == self.settings.steps
        ):
            raise FastdetError(
                f"training has diverged at step {step}: the loss (now {values['total']:.3g}) or its gradient keeps "
                f"being non-finite or above {EXPLODED_LOSS:g}. No such value was saved. "
                f"Start a new run with an --lr below {self.settings.lr:g}"
            )
        if skipped > self.skipped:
            self.reporter.note(f"Step {step}: {skipped} step(s) skipped so far, for a non-finite loss or gradient.")
            self.skipped = skipped

    def _require_sound(self, step: int, part: Batch) -> None:
        """A step's loss is that of the weights before it, so those about to be scored need a look of their own."""
        limit = _HOPELESS_LAST_LOSS if step == self.settings.steps else EXPLODED_LOSS
        if (loss := self.trainer.loss_of(step, part)) < limit:
            return
        other = self.batches[step]  # one bad batch is no divergence
        if isinstance(other, Exception) or not self.trainer.loss_of(step, other[0].to(self.model.device)) < limit:
            raise FastdetError(
                f"training has diverged at step {step}: the loss is {loss:.3g}. These weights were not saved. "
                f"Start a new run with an --lr below {self.settings.lr:g}"
            )

    def _checkpoint(self, step: int, milestone: bool) -> None:
        wishes = [self.stop.is_set(), time.monotonic() - self.saved_at >= self.settings.save_seconds]
        stop, due = distributed.average(torch.tensor(wishes, dtype=torch.float32, device=self.model.device)).tolist()
        if milestone or stop or due:
            state = self.trainer.state() if step < self.settings.steps else None
            distributed.on_first(lambda: self._save(self.folder.last, step, state))
            self.saved_at = time.monotonic()
        if stop:
            self._stop(step)
        if self.settings.validates_after(step):
            self._validate(step)

    def _validate(self, step: int) -> None:
        self.trainer.share_result()
        scores = validate(self.trainer.result, self.val_set, lambda: self._stop(step) if self.stop.is_set() else None)
        score = {"step": step, **scores}
        best = all(score[self.settings.best_by] >= earlier[self.settings.best_by] for earlier in self.scores)
        if best:
            distributed.on_first(lambda: self._save(self.folder.best, step))
        self._plot(
            step, {f"val/{name}": value for name, value in scores.items() if name not in ("images", "max_detections")}
        )
        distributed.on_first(lambda: self.folder.add_score(score))
        self.scores.append(score)
        self.reporter.validated(score, best)

    def _save(self, path: Path, step: int, state: dict[str, Tensor] | None = None) -> None:
        save_model(self.trainer.result, path, state, step=step, **self.facts)
        self.folder.saved.touch()

    def _plot(self, step: int, scalars: dict[str, float]) -> None:
        distributed.on_first(lambda: self.curves.add(step, scalars))

    def _stop(self, step: int) -> None:
        self.reporter.note(f"Stopped and saved after step {step}. To continue, add --resume to the same command.")
        raise KeyboardInterrupt
