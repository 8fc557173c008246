"""Checks options, settings and headers against their annotations. msgspec validates, and this writes the errors."""

import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import cycle
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from fastdet.errors import FastdetError

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
Positives = Annotated[tuple[Positive, ...], Meta(min_length=1)]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)


def field_types(dataclass: type) -> dict[str, Any]:
    hints = get_type_hints(dataclass, include_extras=True)
    return {field.name: hints[field.name] for field in fields(dataclass)}


def check_fields(instance: Any) -> None:
    """For a dataclass's `__post_init__`. Its fields become what JSON would give back, but for tuples."""
    for name, kind in field_types(type(instance)).items():
        object.__setattr__(instance, name, _checked(name, getattr(instance, name), kind))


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
    """Each value as the type that `kinds` gives for its name. Text is read as a user would type it."""
    for name in values:
        if name not in kinds:
            close = difflib.get_close_matches(name, kinds, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(sorted(kinds))}"
            raise FastdetError(f"there is no setting or model option {name!r}; {hint}")
    return {name: _checked(name, value, kinds[name], typed=isinstance(value, str)) for name, value in values.items()}


def _checked(name: str, value: Any, kind: Any, typed: bool = False) -> Any:
    """Returns `value` as `kind`, or raises an error that says what is wanted. `typed` marks text that a user typed."""
    given = _parse(value.strip(), _bare(kind)) if typed else value
    try:
        # JSON takes lists for tuples and NumPy's numbers for Python's, but neither a bool for a number nor a NaN.
        return msgspec.json.decode(json.dumps(given, default=_plain), type=kind)
    except msgspec.DecodeError as error:
        fault = str(error)
    given, arguments = _plain(given) if hasattr(given, "tolist") else given, get_args(_bare(kind))
    if get_origin(_bare(kind)) in (tuple, list) and isinstance(given, tuple | list):
        kinds = arguments if _has_fixed_length(_bare(kind)) else arguments[:1] * len(given)
        for item, item_kind in zip(given, kinds, strict=False):
            _checked(f"each of {name}", str(item) if typed else item, item_kind, typed)
    raise FastdetError(f"{name} must be {_wanted(kind, given, typed) or f'valid ({fault})'}, got {value!r}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else [None]  # which no field takes


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _has_fixed_length(kind: Any) -> bool:
    return get_origin(kind) is tuple and ... not in get_args(kind)


def _parse(text: str, kind: Any) -> Any:
    """Returns the value that `text` spells. Text that spells no value of `kind` is returned as it is."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and arguments[-1] is NoneType:
        return _parse(text, _bare(arguments[0]))
    if origin is Union:  # of words and numbers
        return _parse(text, arguments[not text.isalpha()])
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}.get(text.lower(), text)
    if origin is tuple:
        words = text.strip("()[]").replace(",", " ").split()
        kinds = cycle(_bare(argument) for argument in arguments if argument is not ...)
        return [_parse(word, item_kind) for word, item_kind in zip(words, kinds, strict=False)]
    if kind is bool:
        return _BOOLEANS.get(text.lower(), text)
    with suppress(ValueError):
        if kind in (int, float):
            return int(re.sub(r"\.0*$", "", text)) if kind is int else float(text)
    return text


def _wanted(kind: Any, given: Any, typed: bool) -> str | None:
    """Describes the values of `kind`. It gives their range if `given` is a number of the right type."""
    origin, arguments = get_origin(_bare(kind)), get_args(_bare(kind))
    bounds = next((note for note in get_args(kind) if isinstance(note, Meta)), None)
    if isinstance(given, float) and typed and _bare(kind) is float and not math.isfinite(given):
        return "a finite number"
    if bounds and bounds.le is not None and type(given) in (int, _bare(kind)) and abs(given) < math.inf:
        low = f"from {bounds.ge:g} to" if bounds.gt is None else f"above {bounds.gt:g} and at most"
        return f"{low} {bounds.le:g}"
    if origin in (Union, UnionType):
        return ", or ".join(str(_wanted(choice, None, typed)) for choice in arguments)
    if origin is Literal:
        return f"one of {', '.join(map(str if typed else repr, arguments))}"
    if origin in (tuple, list):
        count = len(arguments) if _has_fixed_length(_bare(kind)) else "one or more"
        values = f"{count} values with commas between" if typed else f"a list of {count} values"
        return f"{values}, each {_wanted(arguments[0], None, typed)}"
    return _KINDS.get(origin or _bare(kind))
