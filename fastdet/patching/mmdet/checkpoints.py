"""Lets `torch.load` open MMEngine's checkpoints, which hold the training log beside the weights, and nothing more."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from torch import serialization

from fastdet.patching.changes import Change, Swap


class _Allowance:
    name = "torch.serialization.safe_globals"

    def __init__(self, allowed: dict[str, Callable[..., Any]]) -> None:
        # What the user has allowed stays in force. As pairs, ours are also not taken for theirs when they are removed.
        taken = {
            entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
            for entry in serialization.get_safe_globals()
        }
        self.context = serialization.safe_globals([(each, name) for name, each in allowed.items() if name not in taken])

    def apply(self) -> None:
        self.context.__enter__()

    def undo(self) -> None:
        self.context.__exit__(None, None, None)


def changes(logging: ModuleType) -> Iterator[Change]:
    history = logging.HistoryBuffer

    def statistic(owner: object, name: str) -> Any:
        """Stands for `getattr`, by which a log names its four methods. The real one would reach any code."""
        if owner is not history or name not in ("current", "max", "mean", "min"):
            raise pickle.UnpicklingError(f"a checkpoint of MMEngine has no need of the attribute {name!r}")
        return getattr(history, name)

    numbers = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    classes = (history, np.ndarray, np.dtype, *numbers)
    # NumPy 1 and NumPy 2 wrote the same two functions under different names.
    builders: Any = (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0])
    yield _Allowance(
        {f"{each.__module__}.{each.__qualname__}": each for each in classes}
        | {f"numpy.{core}.multiarray.{each.__name__}": each for core in ("core", "_core") for each in builders}
        | {"builtins.getattr": statistic}
    )


def restrict_downloads(checkpoint: ModuleType) -> Iterator[Change]:
    """torch's hub unpickles anything. With `weights_only=None` it decides as `torch.load` does for a file."""
    yield Swap(checkpoint, "load_url", partial(checkpoint.load_url, weights_only=None))
