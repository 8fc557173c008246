"""Fast kernels for object detection, and detectors built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from fastdet._version import __version__ as __version__

if TYPE_CHECKING:
    from fastdet import data, dehaze, evaluation, interop, models, nn, ops, training
    from fastdet.loading import load

__all__ = ["data", "dehaze", "evaluation", "interop", "load", "models", "nn", "ops", "training"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that someone who wants only the ops does not wait for torchvision and timm.
    if name == "load":
        return importlib.import_module("fastdet.loading").load
    if name in __all__:
        return importlib.import_module(f"fastdet.{name}")
    raise AttributeError(f"module 'fastdet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
