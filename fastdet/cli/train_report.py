"""Shows a training run on the terminal."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean

from fastdet.cli.data import print_summary
from fastdet.cli.progress import ProgressBar
from fastdet.data import Summary
from fastdet.evaluation.coco import COCO_CAP
from fastdet.training import Reporter, Settings

_AVERAGED_LOSSES = 10


class TrainingReport(ProgressBar, Reporter):
    def checked(self, title: str, summary: Summary) -> None:
        print_summary(summary, title)

    def started(self, step: int, settings: Settings) -> None:
        self._losses: deque[float] = deque(maxlen=_AVERAGED_LOSSES)
        where = f", resuming after step {step:,}" if step else ""
        self.note(
            f"{settings.steps:,} steps of {settings.batch_size} images, {settings.optimizer} at {settings.lr:g}{where}"
        )
        self.start("Step", settings.steps, step)

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        if math.isfinite(losses["total"]):
            self._losses.append(losses["total"])
        self.update(step, f"loss {fmean(self._losses or [math.nan]):.3f}")

    def validated(self, score: Mapping[str, float], best: bool) -> None:
        figures = f"AP50 {score['ap50']:.3f}, AP {score['ap']:.3f} on {score['images']:,} validation images"
        if score["max_detections"] != COCO_CAP:
            figures += f", counting up to {score['max_detections']:,} detections"
        self.note(f"Step {score['step']:,}: {figures}{' (the best so far)' if best else ''}")

    def note(self, text: str) -> None:
        self.console.print(text)
