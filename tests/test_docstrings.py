"""Everything that the public modules export has a docstring, which names each of its parameters."""

import importlib
import inspect
import re
from functools import partial

import pytest

import fastdet

PACKAGES = [name for name in fastdet.__all__ if name not in ("load", "patch", "unpatch")]
MODULES = ["fastdet", "fastdet.plugins", *(f"fastdet.{name}" for name in PACKAGES)]


def is_ours(value):
    return (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__.startswith("fastdet.")


def own_docstring(value):
    """Not an inherited one, nor the signature that a dataclass or a named tuple gets in place of one."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{value.__name__}(") else text


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def faults(name, text, names, attributes=()):
    sections = "\n".join(re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", text, re.MULTILINE))
    entries = set(re.findall(r"^    \**(\w+):", sections, re.MULTILINE))
    named = entries | set(re.findall(r"`(\w+)[`\[ ]", text))
    return [
        *([] if text else [f"{name} has no docstring"]),
        *(f"{name} does not name {missing}" for missing in sorted(names - named)),
        *(f"{name} has no {stale}" for stale in sorted(entries - names - set(attributes))),
    ]


def faults_of(value):
    name = value.__qualname__
    if not inspect.isclass(value):
        return faults(name, own_docstring(value), parameters(value))
    # The reference shows no special method, so the class's own docstring covers building it and calling it.
    special = [vars(value)[method] for method in ("__new__", "__init__", "__call__") if method in vars(value)]
    names = {each for method in special for each in parameters(getattr(method, "__func__", method))} - {"_cls"}
    attributes = [*dir(value), *inspect.get_annotations(value), *re.findall(r"self\.(\w+)", inspect.getsource(value))]
    public = [member for key, member in vars(value).items() if not key.startswith("_")]
    methods = [getattr(member, "fget", getattr(member, "__func__", member)) for member in public]
    found = faults(name, own_docstring(value), names, attributes)
    return found + [fault for method in filter(is_ours, methods) for fault in faults_of(method)]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings_name_every_parameter(name):
    module = importlib.import_module(name)
    exported = [getattr(module, key) for key in getattr(module, "__all__", vars(module))]
    callables = list(filter(is_ours, (value.func if isinstance(value, partial) else value for value in exported)))
    assert callables
    assert [fault for value in callables for fault in faults_of(value)] == []


def test_a_missing_or_stale_parameter_is_found():
    def area(boxes, offset, scale):
        """The areas of `boxes`.

        Args:
            scale: Multiplies them.
            clip: Is gone.
        """

    assert [fault.partition(" ")[2] for fault in faults_of(area)] == ["does not name offset", "has no clip"]
