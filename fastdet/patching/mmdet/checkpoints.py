"""Lets `torch.load` open MMEngine's checkpoints, which hold the training log beside the weights, and nothing more."""

import pickle
import sys
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from torch import serialization

from fastdet.patching.changes import Repair


def _allowance() -> AbstractContextManager[object]:
    history = sys.modules["mmengine.logging"].HistoryBuffer

    def statistic(owner: object, name: str) -> Any:
        """Stands for `getattr`, by which a log names its four methods. The real one would reach any code."""
        if owner is not history or name not in ("current", "max", "mean", "min"):
            raise pickle.UnpicklingError(f"a checkpoint of MMEngine has no need of the attribute {name!r}")
        return getattr(history, name)

    numbers = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    classes = (history, np.ndarray, np.dtype, *numbers)
    # NumPy 1 and NumPy 2 wrote the same two functions under different names.
    builders: Any = (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0])
    allowed = (
        {f"{each.__module__}.{each.__qualname__}": each for each in classes}
        | {f"numpy.{core}.multiarray.{each.__name__}": each for core in ("core", "_core") for each in builders}
        | {"builtins.getattr": statistic}
    )
    # What the user has allowed stays in force. As pairs, ours are also not taken for theirs when they are removed.
    taken = {
        entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
        for entry in serialization.get_safe_globals()
    }
    return serialization.safe_globals([(each, name) for name, each in allowed.items() if name not in taken])


def _restricted_downloads() -> AbstractContextManager[object]:
    """torch's hub unpickles anything. With `weights_only=None` it decides as `torch.load` does for a file."""
    module = sys.modules["mmengine.runner.checkpoint"]
    return mock.patch.object(module, "load_url", partial(module.load_url, weights_only=None))


REPAIRS = [
    Repair("torch.serialization.safe_globals", "mmengine.logging", _allowance),
    Repair("mmengine.runner.checkpoint.load_url", "mmengine.runner.checkpoint", _restricted_downloads),
]
