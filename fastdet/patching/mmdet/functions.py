"""Reroutes a `torch.autograd.Function`, as mmcv's ops are, to a function that brings its own gradient."""

import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from fastdet.patching.changes import Swap, covered


class Redirect(Swap):
    """Sends `function.apply` to `fast`, which takes its arguments by position and may return `NotImplemented`.

    mmcv publishes `op = Function.apply`, and others import that. Give it as `alias`, and every module's copy follows.
    """

    def __init__(self, function: Any, fast: Callable[..., Any], alias: Callable[..., Any] | None = None) -> None:
        def call(cls: Any, *args: Any) -> Any:
            routed = self.applied and cls is function and covered(args)  # a subclass has its own `forward`
            result = fast(*args) if routed else NotImplemented
            return super(function, cls).apply(*args) if result is NotImplemented else result

        super().__init__(function, "apply", classmethod(call))
        self.call, self.alias, self.applied = MethodType(call, function), alias, False

    def apply(self) -> None:
        super().apply()
        self.applied = True
        if self.alias:
            _rebind(self.alias, self.call)

    def undo(self) -> None:
        super().undo()
        self.applied = False
        if self.alias:
            _rebind(self.call, self.alias)


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # a lazy module would load
            names = vars(module)
            names.update({name: new for name, value in list(names.items()) if value is old})
