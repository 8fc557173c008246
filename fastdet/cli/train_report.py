"""Shows a training run on the terminal."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean

from fastdet.cli.data import print_summary
from fastdet.cli.progress import ProgressBar
from fastdet.cli.text import printable
from fastdet.data import Summary
from fastdet.evaluation.coco import COCO_CAP
from fastdet.training import Reporter, Settings

_AVERAGED_LOSSES = 10


class TrainingReport(ProgressBar, Reporter):
    def checked(self, title: str, summary: Summary) -> None:
        print_summary(summary, title)

    def planned(self, text: str) -> None:
        self.note(text)

    def started(self, step: int, settings: Settings) -> None:
        self._losses: deque[float] = deque(maxlen=_AVERAGED_LOSSES)
        self._timed = False
        if step:
            self.note(f"  resuming after step {step:,}")
        self.start("Step", settings.steps, step)

    def timed(self, seconds: float) -> None:
        self._timed = True
        self.note(f"Expected time: about {_duration(seconds)}")

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        if math.isfinite(losses["total"]):
            self._losses.append(losses["total"])
        if self._timed or self.console.is_interactive:  # a log gives the expected time first
            self.update(step, f"loss {fmean(self._losses or [math.nan]):.3f}")

    def validated(self, score: Mapping[str, float], best: bool) -> None:
        figures = f"AP50 {score['ap50']:.3f}, AP {score['ap']:.3f} on {score['images']:,} validation images"
        if score["max_detections"] != COCO_CAP:
            figures += f", counting up to {score['max_detections']:,} detections"
        self.note(f"Step {score['step']:,}: {figures}{' (the best so far)' if best else ''}")

    def note(self, text: str) -> None:
        self.console.print(printable(text))


def _duration(seconds: float) -> str:
    """In the largest unit of which it has two."""
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    unit = next((name for name, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{max(2, round(seconds / units.get(unit, 1))):,} {unit}"
