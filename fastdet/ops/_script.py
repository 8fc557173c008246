"""TorchScript compiles an op's public function as it stands, or its script form where it cannot read the signature."""

from collections.abc import Callable
from typing import Any, TypeVar

Form = TypeVar("Form", bound=Callable[..., Any])


def script_form(function: Callable[..., Any]) -> Callable[[Form], Form]:
    """Marks what is compiled in place of `function`, which may have `Literal`, `Sequence` or keyword-only options."""

    def mark(form: Form) -> Form:
        function.__prepare_scriptable__ = lambda: form  # type: ignore[attr-defined]
        return form

    return mark
