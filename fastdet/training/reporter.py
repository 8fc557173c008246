"""What a run tells whoever watches it."""

from collections.abc import Mapping

from fastdet.data import Summary
from fastdet.training.settings import Settings


class Reporter:
    """Says nothing. A subclass shows what it overrides; only the first process calls it."""

    def checked(self, title: str, summary: Summary) -> None:
        """A data set has passed its check."""

    def started(self, step: int, settings: Settings) -> None:
        """Training is about to go on from `step`."""

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        """`step` steps are done."""

    def validated(self, score: Mapping[str, float], best: bool) -> None:
        """`score` is a new row of `validation.json`."""

    def note(self, text: str) -> None:
        """Something happened that the user should know."""
