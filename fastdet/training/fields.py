"""Typed values for the fields of a dataclass, from what a user typed or a JSON file holds."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fastdet.errors import FastdetError

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def field_types(dataclass: type) -> dict[str, Any]:
    hints = get_type_hints(dataclass)
    return {field.name: hints[field.name] for field in fields(dataclass)}


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """`["batch-size=8"]` becomes `{"batch_size": "8"}`."""
    values = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise FastdetError(f"--set takes NAME=VALUE, not {assignment!r}")
        values[name.strip().replace("-", "_")] = value
    return values


def convert_all(values: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Each value as the type that `kinds` gives for its name."""
    converted = {}
    for name, value in values.items():
        if name not in kinds:
            close = difflib.get_close_matches(name, kinds, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(sorted(kinds))}"
            raise FastdetError(f"there is no setting or model option {name!r}; {hint}")
        try:
            converted[name] = _convert(value, kinds[name])
        except (ValueError, TypeError, KeyError):
            raise FastdetError(f"{name} must be {_describe(kinds[name])}, not {value!r}") from None
    return converted


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments, text = get_origin(kind), get_args(kind), str(value).strip().lower()
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}[text]
    if origin is tuple:
        items = text.strip("()[]").replace(",", " ").split() if isinstance(value, str) else value
        kinds = arguments[:1] * len(items) if Ellipsis in arguments else arguments
        return tuple(_convert(item, item_kind) for item, item_kind in zip(items, kinds, strict=True))
    if kind is bool:
        return _TRUTH[text]
    if kind is float and not math.isfinite(float(text)):
        raise ValueError(text)
    return kind(text)


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin is tuple:
        count = "" if Ellipsis in arguments else f"{len(arguments)} "
        return f"{count}values with commas between, each {_describe(arguments[0])}"
    return {bool: "true or false", int: "a whole number", float: "a finite number"}[kind]
