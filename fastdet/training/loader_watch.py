"""Warns when the data loader is the bottleneck of a run."""

import os
import time
from collections import deque
from collections.abc import Callable

import torch

from fastdet.training import distributed

_STEPS = 40  # which are judged together
_WAITING_SHARE = 0.2  # the fraction of a step's time that counts as a long wait


class LoaderWatch:
    """A step is starved if its batch took long to come, and the device had finished all its work by then."""

    def __init__(self, device: torch.device, workers: int, note: Callable[[str], None]) -> None:
        self._workers, self._note, self._told = workers, note, False
        self._finished = torch.cuda.Event() if device.type == "cuda" else None
        self._device = device
        self._starved: deque[bool] = deque(maxlen=_STEPS)
        self._asked = self._arrived = time.perf_counter()

    def asking(self) -> None:
        """The last step has been launched, and the next batch is about to be asked for."""
        if self._finished:
            self._finished.record(torch.cuda.current_stream(self._device))
        self._asked = time.perf_counter()

    def arrived(self) -> None:
        now = time.perf_counter()
        is_idle = self._finished is None or self._finished.query()
        self._starved.append(is_idle and now - self._asked > _WAITING_SHARE * (now - self._arrived))
        self._arrived = now
        if not self._told and len(self._starved) == _STEPS and 2 * sum(self._starved) > _STEPS:
            self._told = True
            self._note(f"{sum(self._starved)} of the last {_STEPS} steps waited for the loader. {self._advice()}")

    def _advice(self) -> str:
        cores = len(os.sched_getaffinity(0)) // distributed.local_processes()
        if self._workers < cores - 1 or self._workers == 0:
            return f"Stop the run, and resume it with --workers {max(1, cores - 1)}."
        return f"Its {self._workers} workers have all the cores: use more cores, smaller image files or a faster disk."
