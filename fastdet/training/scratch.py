"""Keeps large images decoded in a file, so that a crop costs only its own pixels in every loader worker."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from fastdet.data import Dataset, read_image
from fastdet.training import distributed


@contextmanager
def decoded(dataset: Dataset, gigabytes: float) -> Iterator[Dataset]:
    """The same set, whose largest images come from a temporary file that has no name and so cannot be left behind."""
    free = shutil.disk_usage(tempfile.gettempdir()).free
    budget = min(gigabytes * 1e9, free / 2) / distributed.local_processes()
    records = list(dataset.records)
    shapes = {index: (3, *record.size) for index, record in enumerate(records) if not record.fetch}
    order = sorted(shapes, key=lambda index: -math.prod(shapes[index]))
    ends = takewhile(lambda end: end <= budget, accumulate(math.prod(shapes[index]) for index in order))

    def keep(index: int, end: int) -> None:
        pixels = read_image(records[index].image, dataset.pixel_range).numpy()
        with open(path, "r+b") as own:
            own.seek(start := end - pixels.size)
            own.write(pixels.data)
        records[index] = replace(records[index], fetch=partial(_mapped, path, start, shapes[index]))

    with tempfile.TemporaryFile() as file:
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"  # also serves workers that are not forked
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(keep, order, ends))
        yield replace(dataset, records=records)


def _mapped(path: str, start: int, shape: tuple[int, ...], seed: int) -> tuple[Tensor, dict[str, np.ndarray]]:
    return torch.from_numpy(np.memmap(path, np.uint8, "c", start, shape)), {}
