"""Holds back Ctrl-C and SIGTERM until the run has reached a point that it can resume from."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_ECHO_SECONDS = 0.5  # `timeout` and torchrun pass one signal on to a process that has had it already


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The first signal only sets the event. A later one raises KeyboardInterrupt at once."""
    requested, first = threading.Event(), 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal first
        if not first:
            first = time.monotonic()
            requested.set()
        elif time.monotonic() - first >= _ECHO_SECONDS:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    except RuntimeError:
        if requested.is_set():  # the signal ended a loader worker or another process as well
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
