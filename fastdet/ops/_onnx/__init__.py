"""Gives `torch.onnx.export` the ops' forms in standard ONNX. They are imported only when one of its exporters is."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import torch

from fastdet.ops import private_torch

# A module of each exporter, and ours that registers the forms with it.
_FOLLOWERS = {
    private_torch.ONNX_OPS_MODULE: "fastdet.ops._onnx.dynamo",
    "torch.onnx": "fastdet.ops._onnx.torchscript",
}
has_dynamo_forms = False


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
    global has_dynamo_forms
    registered = importlib.import_module(_FOLLOWERS[name]).register()
    if name == private_torch.ONNX_OPS_MODULE:
        has_dynamo_forms = registered


def explain_missing_forms() -> None:
    """Names the cause if the default exporter is about to fail on an op, because it could not be given the forms.

    The exporter would swallow an error here and try another way to capture the model, so the error is left to it.
    """
    if not has_dynamo_forms and torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        warnings.warn(private_torch.missing("Exporting fastdet's ops to ONNX", "register_onnx_form"), stacklevel=1)
