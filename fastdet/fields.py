"""Checks options, settings and headers against their annotations. pydantic judges; this words the verdict."""

import difflib
import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from annotated_types import Interval, MinLen
from pydantic import ConfigDict, TypeAdapter, ValidationError

from fastdet.errors import FastdetError

Count = Annotated[int, Interval(ge=1, le=1_000_000)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Positive = Annotated[float, Interval(ge=1e-6, le=1e6)]
Positives = Annotated[tuple[Positive, ...], MinLen(1)]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}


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
    try:
        if typed:
            return _adapter(kind).validate_python(_split(value.strip(), _bare(kind)))
        # By way of JSON, which takes lists for tuples and NumPy's numbers for Python's, but no bool for a number.
        return _adapter(kind).validate_json(json.dumps(value, default=_plain), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
    if first["loc"] and first["type"] != "missing" and get_origin(_bare(kind)) in (tuple, list):
        name, value, kind = f"each of {name}", first["input"], get_args(_bare(kind))[0]
    raise FastdetError(f"{name} must be {_wanted(kind, first['type'], typed) or first['msg']}, got {value!r}")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else [None]  # which no field takes


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _split(text: str, kind: Any) -> Any:
    if get_origin(kind) is Union:  # of words and numbers
        return _split(text, get_args(kind)[not text.isalpha()])
    if get_origin(kind) is Literal:
        return {str(choice).lower(): choice for choice in get_args(kind)}.get(text.lower(), text)
    return text.strip("()[]").replace(",", " ").split() if get_origin(kind) is tuple else text


def _wanted(kind: Any, fault: str, typed: bool) -> str | None:
    bounds = next((note for note in get_args(kind) if isinstance(note, Interval)), None)
    if bounds and fault.startswith(("greater_than", "less_than")):
        low = f"from {bounds.ge:g} to" if bounds.gt is None else f"above {bounds.gt:g} and at most"
        return f"{low} {bounds.le:g}"
    origin, arguments = get_origin(_bare(kind)), get_args(_bare(kind))
    if origin is Union:
        return ", or ".join(str(_wanted(choice, "", typed)) for choice in arguments)
    if origin is Literal:
        return f"one of {', '.join(map(str if typed else repr, arguments))}"
    if origin in (tuple, list):
        count = len(arguments) if origin is tuple and ... not in arguments else "one or more"
        values = f"{count} values with commas between" if typed else f"a list of {count} values"
        return f"{values}, each {_wanted(arguments[0], '', typed)}"
    return "a finite number" if typed and fault == "finite_number" else _KINDS.get(origin or _bare(kind))
