"""Fast kernels for object detection, and detectors built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from fastdet._version import __version__ as __version__

if TYPE_CHECKING:
    from fastdet import data, dehaze, evaluation, interop, models, nn, ops, patching, training
    from fastdet.loading import load
    from fastdet.patching import patch, unpatch

__all__ = [
    "data",
    "dehaze",
    "evaluation",
    "interop",
    "load",
    "models",
    "nn",
    "ops",
    "patch",
    "patching",
    "training",
    "unpatch",
]
_FUNCTIONS = {"load": "loading", "patch": "patching", "unpatch": "patching"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that someone who wants only the ops does not wait for torchvision and timm.
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"fastdet.{_FUNCTIONS[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"fastdet.{name}")
    raise AttributeError(f"module 'fastdet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
