"""Threads that keep reading and writing out of the model's way, and hold only a few images."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_IMAGES_AHEAD, _PIXELS_AHEAD = 16, 8_000_000  # images beyond one per thread, and pixels per thread


def decoded_ahead(
    decode: Callable[[Item], Result], items: Iterable[Item], pixels: Callable[[Item], int]
) -> Generator["Future[Result]", None, None]:
    """The future of each item's `decode`, in order, from a thread for each core. Large images run fewer at a time."""
    threads = len(os.sched_getaffinity(0))
    pool, pending, held = ThreadPoolExecutor(threads), deque[tuple[Future[Result], int]](), 0
    try:
        for item in items:
            held += (size := pixels(item))
            while pending and (len(pending) >= threads + _IMAGES_AHEAD or held > threads * _PIXELS_AHEAD):
                future, done = pending.popleft()
                held -= done
                yield future
            pending.append((pool.submit(decode, item), size))
        while pending:
            yield pending.popleft()[0]
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def ahead(items: Iterator[Item], depth: int) -> Iterator[Iterator[Item]]:
    """The `items`, none of which is None, made by another thread up to `depth` before they are asked for."""

    def ready() -> Iterator[Item]:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item

    with ThreadPoolExecutor(1) as thread:
        yield ready()


@contextmanager
def behind(function: Callable[..., None], depth: int) -> Iterator[Callable[..., None]]:
    """`function`, run in order by another thread, up to `depth` calls late. Every call is run, however this ends."""
    pending: deque[Future[None]] = deque()

    def call(*arguments: Any) -> None:
        pending.append(thread.submit(function, *arguments))
        if len(pending) > depth:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as thread:
        yield call
        while pending:
            pending.popleft().result()


@contextmanager
def one_interrupt() -> Iterator[None]:
    """Ctrl-C or SIGTERM raises KeyboardInterrupt once. Another must not close a file that a thread is finishing."""

    def interrupt(number: int, frame: object) -> None:
        for each in numbers:
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
