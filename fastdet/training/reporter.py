"""Callbacks that report a run's progress."""

from collections.abc import Mapping

from fastdet.data import Summary
from fastdet.training.settings import Settings


class Reporter:
    """Callbacks for a run's progress, which do nothing until a subclass overrides them.

    Only the first process (rank 0) calls them.
    """

    def checked(self, title: str, summary: Summary) -> None:
        """The data set called `title` has passed its check, and has this `summary`."""

    def planned(self, text: str) -> None:
        """`text` says in a few lines what the run will do."""

    def started(self, step: int, settings: Settings) -> None:
        """Training is about to go on from `step`, with these `settings`."""

    def timed(self, seconds: float) -> None:
        """The first few steps have been timed, and the rest of the run should take `seconds`."""

    def stepped(self, step: int, losses: Mapping[str, float]) -> None:
        """`step` steps are done, and `losses` has the latest value of each term."""

    def validated(self, score: Mapping[str, float], best: bool) -> None:
        """`score` is a new row of `validation.json`, and `best` says whether it is the best so far."""

    def note(self, text: str) -> None:
        """`text` is a message that the user should see."""
