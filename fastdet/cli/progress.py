"""Progress on the standard error stream: a bar in a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fastdet.cli.text import printable

Bar = TypeVar("Bar", bound="ProgressBar")

_LOG_SECONDS = 30.0
_DRAW_SECONDS = 0.1  # drawing the bar takes longer than a GPU takes for an image


class ProgressBar:
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        title, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
        columns = title, BarColumn(), MofNCompleteColumn(), status
        # Drawn by `update` alone: a drawing thread could hold a lock at the moment that loader workers fork.
        self._bar = Progress(*columns, console=self.console, auto_refresh=False, redirect_stdout=False, transient=True)

    def __enter__(self: Bar) -> Bar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def start(self, title: str, total: int | None, done: int = 0) -> None:
        """`total` may be an estimate, or unknown."""
        self._title, self._total, self._first = printable(title), total, done
        self._started = self._logged = time.monotonic()
        self._drawn = -_DRAW_SECONDS
        self._task = self._bar.add_task(self._title, total=total, completed=done, status="")
        if self.console.is_interactive:
            self._bar.start()

    def update(self, done: int, status: str = "") -> None:
        now = time.monotonic()
        if now - self._drawn < _DRAW_SECONDS and now - self._logged < _LOG_SECONDS:
            return
        self._drawn = now
        if self._total is not None:
            self._total = max(self._total, done)
            left = timedelta(seconds=round((now - self._started) / (done - self._first) * (self._total - done)))
            status = f"{status}  ETA {left}".strip()
        if self.console.is_interactive:
            self._bar.update(self._task, total=self._total, completed=done, status=status, refresh=True)
        elif now - self._logged >= _LOG_SECONDS:
            self.console.print(f"{self._title} {done}/{self._total or '?'}  {status}")
            self._logged = now
