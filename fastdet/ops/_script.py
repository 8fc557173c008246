"""TorchScript compiles an op's public function, or a substitute where it cannot read that function's signature."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastdet.ops import private_torch

Function = TypeVar("Function", bound=Callable[..., Any])


def script_form(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks what is compiled in place of `function`, which may have `Literal`, `Sequence` or keyword-only options."""

    def mark(substitute: Function) -> Function:
        def prepare() -> Function:
            if private_torch.register_builtin is None:
                raise RuntimeError(private_torch.missing("Scripting fastdet's ops", "register_builtin"))
            return substitute

        function.__prepare_scriptable__ = prepare  # type: ignore[attr-defined]
        return substitute

    return mark
