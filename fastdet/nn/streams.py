"""Runs a network's independent branches on parallel CUDA streams, where its caller has lent it some."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class _Lent(threading.local):
    streams: Sequence[torch.cuda.Stream] = ()


_lent = _Lent()


@contextmanager
def lending(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """Lets `parallel_map` use `streams` in this thread, besides the current stream."""
    before, _lent.streams = _lent.streams, streams
    try:
        yield
    finally:
        _lent.streams = before


def parallel_map(function: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
    """`list(map(function, *columns))`. With lent streams, the calls overlap on the GPU until this returns.

    Torch reuses a freed tensor's memory at once on the stream that allocated it. That is safe here because every stream
    waits for all earlier work as it forks, and the arguments stay alive until the join.
    """
    rows = list(zip(*columns, strict=True))
    sides = () if torch.compiler.is_compiling() else _lent.streams[: len(rows) - 1]
    if not sides:
        return [function(*row) for row in rows]
    main, results = torch.cuda.current_stream(), []
    for side in sides:
        side.wait_stream(main)
    try:
        with lending(()):
            for index, row in enumerate(rows):
                with torch.cuda.stream(sides[(index - 1) % len(sides)] if index else main):
                    results.append(function(*row))
    finally:
        for side in sides:
            main.wait_stream(side)
    return results


def run_each(layers: Iterable[Callable[[Any], Result]], inputs: Iterable[Any]) -> list[Result]:
    """Each layer on its own input, by `parallel_map`."""
    return parallel_map(lambda layer, input: layer(input), layers, inputs)
