"""Gives `torch.onnx.export` the ops' translations to standard ONNX, once one of its exporters is imported."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from fastdet.ops import private_torch

# A module of each exporter, and ours that registers the translations with it.
_FOLLOWERS = {
    private_torch.ONNX_OPS_MODULE: "fastdet.ops._onnx.dynamo",
    "torch.onnx": "fastdet.ops._onnx.torchscript",
}


class _Finder:
    """Has a module's follower imported right after it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _FOLLOWERS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                _follow(name)

            spec.loader.exec_module = execute_both  # type: ignore[method-assign]
        return spec


def register() -> None:
    """An exporter lists its ops before it runs the model, so the first call of an op would be too late for this."""
    sys.meta_path.insert(0, _Finder())
    for name in _FOLLOWERS:
        if name in sys.modules:
            _follow(name)


def _follow(name: str) -> None:
    importlib.import_module(_FOLLOWERS[name]).register()
