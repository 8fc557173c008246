"""What fastdet should reach. A target whose figures were not measured has no verdict."""

from dataclasses import dataclass

from harness.figures import FIGURES, number
from harness.results import YARDSTICKS, Entry, Result, Verdict

FASTEST = "the fastest peer"


@dataclass(frozen=True)
class Target:
    """fastdet's `variant` (by default each) is `ratio` times better than `peer`, by default in its best variant."""

    peer: str
    ratio: float
    variant: str | None = None
    peer_variant: str | None = None
    measure: str = "median_ms"

    def judge(self, ours: Entry, result: Result) -> Verdict | None:
        # A yardstick makes no claim about the host, so a GPU's kernels alone are held to it.
        on_device = self.peer in YARDSTICKS and self.measure == "median_ms" and "device_ms" in ours.figures
        measure = "device_ms" if on_device else self.measure
        named = [e for e in result.entries if e.library == self.peer and self.peer_variant in (None, e.variant)]
        peers = result.peers(measure) if self.peer == FASTEST else [e for e in named if measure in e.figures]
        if self.variant not in (None, ours.variant) or not peers or not ours.figures.get(measure):
            return None
        reached = min(entry.figures[measure] for entry in peers) / ours.figures[measure]
        goal = f"{self.ratio:.3g}× {self.peer} {self.peer_variant or ''}".strip()
        what = "" if self.measure == "median_ms" else f" in {FIGURES[measure].label}"
        return Verdict(ours.variant, f"{goal}{what} ({number(reached)}×)", reached >= self.ratio)


@dataclass(frozen=True)
class Bound:
    """One of fastdet's own figures is at most `limit`, or at least that."""

    measure: str
    limit: float
    at_least: bool = False

    def judge(self, ours: Entry, result: Result) -> Verdict | None:
        if (value := ours.figures.get(self.measure)) is None:
            return None
        figure = FIGURES[self.measure]
        text = f"{figure.label} {'≥' if self.at_least else '≤'} {figure.show(self.limit)}"
        return Verdict(ours.variant, text, value >= self.limit if self.at_least else value <= self.limit)
