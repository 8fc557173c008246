"""TorchScript compiles an op's public function as it stands, or its script form where it cannot read the signature."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastdet.ops import private_torch

Form = TypeVar("Form", bound=Callable[..., Any])


def script_form(function: Callable[..., Any]) -> Callable[[Form], Form]:
    """Marks what is compiled in place of `function`, which may have `Literal`, `Sequence` or keyword-only options."""

    def mark(form: Form) -> Form:
        def prepare() -> Form:
            if private_torch.register_builtin is None:
                raise RuntimeError(private_torch.missing("Scripting fastdet's ops", "register_builtin"))
            return form

        function.__prepare_scriptable__ = prepare  # type: ignore[attr-defined]
        return form

    return mark
