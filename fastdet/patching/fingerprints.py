"""Fingerprints of other libraries' functions, and the list of those that the routes were checked against.

A function is named `module:path`, by the place where its caller looks it up. Its fingerprint is a hash of its syntax
tree without docstrings and annotations, so comments, layout and the version of Python make no difference.
"""

import ast
import functools
import hashlib
import json
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

FILE = Path(__file__).with_suffix(".json")
ABSENT = "absent"  # a helper that this release does not have
UNREADABLE = "unreadable"  # no Python function, or one whose source is missing or is not what runs. Never listed
_IGNORED_FIELDS = {"annotation", "ctx", "kind", "returns", "type_comment", "type_params"}

# The code that each of the patch's trampolines stands in for, by the trampoline's id. Trampolines are never freed.
replaced_code: dict[int, CodeType] = {}


@functools.cache
def known() -> dict[str, dict[str, str]]:
    """For each function, the fingerprints that were checked, each with the release that it was checked on."""
    return json.loads(FILE.read_text(encoding="utf-8"))


class Inspection:
    """The fingerprints of some functions as they are now, with those of any wrappers other than torch's own.

    With `innermost` the wrappers do not count. That is for a routed function, whose decorators still run.
    """

    def __init__(self, names: Sequence[str], innermost: bool = False) -> None:
        self._seen: list[tuple[Any, str, Any]] = []
        self._modules = [(module, sys.modules.get(module)) for module in {name.partition(":")[0] for name in names}]
        self.found = {name: self._fingerprints(name)[-1 if innermost else 0 :] for name in names}
        self.unknown = [name for name, own in self.found.items() if not set(own) <= known().get(name, {}).keys()]

    def is_current(self) -> bool:
        """Whether nothing has been assigned to any of the names since. This is cheap enough for every call."""
        return all(getattr(owner, name, None) == value for owner, name, value in self._seen) and all(
            sys.modules.get(name) is module for name, module in self._modules
        )

    def _read(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, None)
        self._seen.append((owner, name, value))
        return value

    def _fingerprints(self, name: str) -> list[str]:
        module, path = name.split(":")
        if (value := sys.modules.get(module)) is None:  # then the original cannot be calling it either
            return []
        for attribute in path.split("."):
            value = self._read(value, attribute)
        if value is None:
            return [ABSENT]
        return [
            of_code(self._read(each, "__code__")) if type(each) is FunctionType else UNREADABLE
            for each in unwrapped(value)
            if not _is_torchs_wrapper(each)
        ]


def unwrapped(function: Any) -> list[Any]:
    """`function` and all that it wraps, outermost first."""
    function = function.__func__ if type(function) is MethodType else function
    return [function, *unwrapped(function.__wrapped__)] if hasattr(function, "__wrapped__") else [function]


def home_of(function: Any) -> str:
    """The module that defines `function`. Its `__module__` would not do, because `functools.wraps` overwrites that."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _is_torchs_wrapper(function: Any) -> bool:
    return hasattr(function, "__wrapped__") and home_of(function).startswith("torch.")


def of_code(code: CodeType) -> str:
    """The fingerprint of the function that has this code."""
    code = replaced_code.get(id(code), code)
    return _of_code(code, code.co_filename)


@functools.cache
def _of_code(code: CodeType, file: str) -> str:
    linecache.checkcache(file)
    definitions = _definitions("".join(linecache.getlines(file)))
    tree, compiled = definitions.get((code.co_name, code.co_firstlineno), (None, None))
    if tree is None or _instructions(compiled) != _instructions(code):  # the file has changed since it was imported
        return UNREADABLE
    return hashlib.sha256(ascii(_plain(tree)).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=8)
def _definitions(source: str) -> dict[tuple[str, int], tuple[Any, Any]]:
    """The syntax tree and the code of each function in a file, by its name and first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already given them, on import
            module = ast.parse(source)
            compiled = compile(module, "<source>", "exec", dont_inherit=True)
    except SyntaxError:
        return {}
    codes = {(code.co_name, code.co_firstlineno): code for code in _nested(compiled)}
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    trees = {(node.name, [*node.decorator_list, node][0].lineno): node for node in functions}  # type: ignore[attr-defined]
    return {key: (tree, codes[key]) for key, tree in trees.items() if key in codes}


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _instructions(code: Any) -> Any:
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, code.co_varnames, [_instructions(each) for each in code.co_consts]


def _plain(node: Any) -> Any:
    """A syntax tree as nested lists. `ast.dump` would differ between versions of Python."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):  # some versions put empty strings between the parts of an f-string
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    kept = sorted(name for name, value in fields.items() if name not in _IGNORED_FIELDS and value not in (None, []))
    return [type(node).__name__, *([name, _plain(fields[name])] for name in kept)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
