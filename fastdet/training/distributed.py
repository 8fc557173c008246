"""The few things that differ when torchrun starts several processes. With one process each is a no-op."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastdet.devices import pick_device
from fastdet.errors import FastdetError

T = TypeVar("T")

# The other processes wait this long while the first reads a large data set or downloads weights.
_PATIENCE = timedelta(hours=2)


def rank() -> int:
    return dist.get_rank() if processes() > 1 else 0


def processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def local_processes() -> int:
    """Those that share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def joined(device_name: str | None) -> Iterator[torch.device]:
    """Joins the group that torchrun describes in the environment, if any, and gives this process's device."""
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or processes() > 1:
        yield device
        return
    if device.type == "cuda":
        device = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def average(values: Tensor) -> Tensor:
    """The mean of `values` over the processes, in place."""
    if processes() > 1:
        dist.all_reduce(values)
        values /= processes()
    return values


def copy_from_first(tensors: list[Tensor]) -> None:
    if processes() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def gather(value: T) -> list[T]:
    """Every process's `value`, in rank order."""
    values = [value] * processes()
    if processes() > 1:
        dist.all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` in the first process alone. Every process gets its result, or its error."""
    if processes() == 1:
        return action()
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = action()
        except (FastdetError, OSError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
