"""The one way in which the patch alters a function of another library's.

The function object stays, with its defaults and attributes, and only its code is exchanged for a trampoline. So every
alias follows, even one that a built model holds, and a pickle still names the library's function. The trampoline has
the original's parameters, name and place in its file: `inspect` and TorchScript read the original's source, and dynamo
keeps a cache for each function, as it would have.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch

from fastdet.patching import fingerprints, verification
from fastdet.patching.changes import Refusal, Session, dotted, say_unrouted
from fastdet.patching.coverage import OWN_CODE, Uncovered, require_ordinary, tensors_in
from fastdet.patching.usage import Kind, Row

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_UNCHECKED = "differs from every version that fastdet was checked against"
_ROUTES: dict[str, "Route"] = {}


class Route:
    """The claim that `run` equals a library's function for the calls that `covers` lets through.

    Args:
        target: The function, as `module:path`.
        covers: Gets every argument by name, with the library's defaults. It raises `Uncovered` for a call that goes to
            the original.
        run: Gets the same, and alters none of them. If their values turn out not to be covered, it returns an
            `Uncovered`.
        helpers: The library's functions that the original calls and `run` does not, named like `target`. A name that
            starts with `:` is in the target's module.
        is_needed: Says whether to route the function at all, once its module is imported.
    """

    def __init__(
        self,
        target: str,
        covers: Callable[..., None],
        run: Callable[..., Any],
        helpers: Sequence[str] = (),
        is_needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self.target, self.name, self.module = target, dotted(target), target.partition(":")[0]
        self.covers, self.run, self.is_needed = covers, run, is_needed
        self.helpers = [self.module + helper if helper.startswith(":") else helper for helper in helpers]
        self.session: Session | None = None
        self.verifies = False
        _ROUTES[self.name] = self

    @contextlib.contextmanager
    def applied(self, session: Session) -> Iterator[None]:
        if fingerprints.Inspection([self.target], innermost=True).unknown:
            raise Refusal(f"its code {_UNCHECKED}")
        self._inspection = fingerprints.Inspection(self.helpers)
        if reason := self.unknown_helper():
            raise Refusal(reason)
        with _diverted(self.target, self._handler):
            self.session, self.verifies = session, session.verify
            session.ledger.add(Row(self.name, "routed"))
            session.surveys.append(self._note_overrides)
            try:
                yield
            finally:
                self.session = None

    def unknown_helper(self) -> str:
        """Names a helper that is no longer the code that was checked, or nothing. A program may assign to one."""
        if not self._inspection.is_current():
            self._inspection = fingerprints.Inspection(self.helpers)
        unknown = self._inspection.unknown
        return f"its helper {dotted(unknown[0])} {_UNCHECKED}" if unknown else ""

    def original_code(self) -> CodeType:
        """For a route whose coverage depends on which of the known bodies is installed."""
        code = fingerprints.unwrapped(getattr(*_locate(self.target)))[-1].__code__
        return fingerprints.replaced_code.get(id(code), code)

    def note(self, text: str) -> None:
        """Adds a line to this route's part of the report."""
        if self.session:
            self.session.ledger.add(Row(self.name, "note", text))

    def _note_overrides(self) -> None:
        """No call of a subclass's own method reaches the route, so only a search can tell of it."""
        owner, attribute = _locate(self.target)
        heirs, package = [owner] if isinstance(owner, type) else [], self.module.partition(".")[0]
        for heir in heirs:
            heirs += type.__subclasses__(heir)
            if attribute in vars(heir) and heir.__module__.partition(".")[0] != package:
                self.note(f"{heir.__module__}.{heir.__qualname__} overrides it, and runs as its owner wrote it")

    def _handler(self, original: Callable[..., Any], positional: tuple[str, ...]) -> Handler:
        name, covers, run = self.name, self.covers, self.run

        def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            arguments = {**dict(zip(positional, args, strict=True)), **kwargs}
            compiling = torch.compiler.is_dynamo_compiling()
            reason = _obstacle(name) or _uncovered(covers, arguments)
            if not reason and self.verifies and compiling:
                reason = "a compiled call cannot be verified"
            if not reason and self.verifies and self.session and not verification.side.get():
                if name.endswith(".backward"):
                    arguments[positional[0]] = context = verification.SharedContext(args[0])
                    args = context, *args[1:]
                sides = functools.partial(run, **arguments), functools.partial(original, *args, **kwargs)
                result = verification.verify(name, self.session.ledger, tensors_in(arguments), *sides)
                if not isinstance(result, Uncovered):
                    return result
                reason = result.args[0]
            if not reason:
                if compiling:
                    _count(name, "compiled", "")
                result = run(**arguments)
                if not isinstance(result, Uncovered):
                    if not compiling:
                        _count(name, "fastdet", "")
                    return result
                reason = result.args[0]
            _count(name, "compiled" if compiling else "original", reason)
            return original(*args, **kwargs)

        return handle


class Watch:
    """Runs each call of a library's function inside `context(*args, **kwargs)`.

    The original always runs, with the same arguments, so there is no claim that would need a fingerprint.
    """

    def __init__(self, target: str, context: Callable[..., AbstractContextManager[object]]) -> None:
        self.target, self.name, self.module = target, dotted(target), target.partition(":")[0]
        self.context = context

    def is_needed(self) -> bool:
        owner, attribute = _locate(self.target)
        return type(fingerprints.unwrapped(getattr(owner, attribute, None))[-1]) is FunctionType

    def applied(self, session: Session) -> AbstractContextManager[None]:
        return _diverted(self.target, self._handler)

    def _handler(self, original: Callable[..., Any], positional: tuple[str, ...]) -> Handler:
        def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            with self.context(*args, **kwargs):
                return original(*args, **kwargs)

        return handle


# Dynamo runs the next two for real, once, when it traces a call. A compiled graph therefore counts nothing.
@torch.compiler.assume_constant_result
def _obstacle(name: str) -> str:
    """Why no call of this route can go to fastdet at the moment, whatever its arguments."""
    if _ROUTES[name].session is None or verification.side.get() == "original":
        return "the patch is off"
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "it is being traced or exported, and the graph must run without fastdet"
    return _ROUTES[name].unknown_helper()


@torch.compiler.assume_constant_result
def _count(name: str, kind: Kind, reason: str) -> bool:
    session = _ROUTES[name].session
    is_first = bool(session and not verification.side.get() and session.ledger.add(Row(name, kind, reason, 1)))
    if is_first and reason.endswith((OWN_CODE, _UNCHECKED)):
        say_unrouted(name, reason)
    return is_first


def _uncovered(covers: Callable[..., None], arguments: dict[str, Any]) -> str:
    try:
        require_ordinary(tensors_in(arguments))
        covers(**arguments)
    except Uncovered as uncovered:
        return uncovered.args[0]
    except Exception as error:  # arguments too odd to check, for which the original has its own answer
        return f"checking its arguments raised {type(error).__name__}"
    return ""


def _locate(target: str) -> tuple[Any, str]:
    module, path = target.split(":")
    *parents, attribute = path.split(".")
    owner: Any = sys.modules[module]
    for name in parents:
        owner = getattr(owner, name, None)
    return owner, attribute


@contextlib.contextmanager
def _diverted(target: str, make_handler: Callable[..., Handler]) -> Iterator[None]:
    """Sends the calls of `target` to the handler that `make_handler(original, positional names)` returns."""
    owner, attribute = _locate(target)
    function = fingerprints.unwrapped(getattr(owner, attribute))[-1]
    inherited = isinstance(owner, type) and attribute not in vars(owner)
    if inherited:  # the base class must stay as it is, so the subclass gets a copy
        function = _own_copy(owner, function)
        setattr(owner, attribute, function)
    code, key = function.__code__, f"__fastdet_{''.join(filter(str.isalnum, target))}__"
    trampoline, function.__globals__[key] = _prepare(function, code, key, make_handler, owner if inherited else None)
    function.__code__ = trampoline
    try:
        yield
    finally:
        if function.__code__ is trampoline:  # unless somebody else has replaced it since
            function.__code__ = code
        del function.__globals__[key]
        if inherited and vars(owner).get(attribute) is function:
            delattr(owner, attribute)


@functools.cache
def _own_copy(owner: type, function: Any) -> Any:
    return _copy(function, function.__code__)


@functools.cache  # so that what was compiled under one patch serves under the next
def _prepare(
    function: Any, code: CodeType, key: str, make_handler: Callable[..., Handler], heir: Any
) -> tuple[CodeType, Handler]:
    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(heir, self), code.co_name)(*args, **kwargs)

    handler = make_handler(inherited if heir else _copy(function, code), code.co_varnames[: code.co_argcount])
    trampoline = _trampoline(code, key)
    fingerprints.replaced_code[id(trampoline)] = code
    return trampoline, _copy(handler, handler.__code__.replace())  # after a graph break, dynamo caches by code


def _copy(function: Any, code: CodeType) -> Any:
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del copy.__wrapped__  # type: ignore[attr-defined]
    return copy


def _trampoline(code: CodeType, key: str) -> CodeType:
    """Code with the parameters, closure and identity of `code`, which calls the global `key` with its arguments."""
    positional, keywords = code.co_varnames[: code.co_argcount], code.co_varnames[code.co_argcount :]
    keywords, rest = keywords[: code.co_kwonlyargcount], iter(keywords[code.co_kwonlyargcount :])
    args = [f"*{next(rest)}"] if code.co_flags & inspect.CO_VARARGS else []
    kwargs = [f"**{next(rest)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(args or ["*"] * bool(keywords)), *keywords, *kwargs]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    by_position = "".join(f"{each}, " for each in [*positional, *args])
    by_name = ", ".join([*(f"{each!r}: {each}" for each in keywords), *kwargs])
    free = ", ".join(code.co_freevars)
    # One line, so that a traceback shows the original's first. The dead branch gives it the same free variables.
    source = f"lambda {free}: lambda {', '.join(parameters)}: {key}(({by_position}), {{{by_name}}}) if 1 else [{free}]"
    inner = eval(source)(*code.co_freevars).__code__
    identity = ("co_name", "co_qualname", "co_filename", "co_firstlineno")
    return inner.replace(**{name: getattr(code, name) for name in identity if hasattr(code, name)})
