"""The two ways to alter a host, each of which can be undone: rerouting a function, and setting an attribute."""

import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, Protocol

import torch
from packaging.specifiers import SpecifierSet

_ABSENT = object()


class Misfit(Exception):
    """The installed host is not one that the patch is written for."""


class Change(Protocol):
    """Making one checks that the host fits, and alters nothing."""

    name: str

    def apply(self) -> None: ...

    def undo(self) -> None: ...


Part = Callable[[ModuleType], Iterable[Change]]


def require_version(package: ModuleType, versions: str) -> None:
    if not SpecifierSet(versions).contains(str(package.__version__), prereleases=True):
        raise Misfit(f"it needs {package.__name__}{versions}, and {package.__version__} is installed")


class Swap:
    """Sets an attribute of a module or a class. Names that were imported from it earlier keep the old value."""

    def __init__(self, owner: Any, attribute: str, value: Any) -> None:
        self.name = f"{_full_name(owner)}.{attribute}"
        self.owner, self.attribute, self.value = owner, attribute, value
        self.old = vars(owner).get(attribute, _ABSENT)

    def apply(self) -> None:
        setattr(self.owner, self.attribute, self.value)

    def undo(self) -> None:
        if self.old is _ABSENT:
            delattr(self.owner, self.attribute)
        else:
            setattr(self.owner, self.attribute, self.old)


class Route:
    """Sends the calls of a host's function or method to `fast`.

    `fast` gets every argument by name, with the host's defaults, and returns `NotImplemented` for a call that it leaves
    to the original. The function object stays and only its code changes. So every alias follows, even one that a built
    model holds, and a pickled model still names the host's function. TorchScript compiles the original's source.
    """

    def __init__(self, owner: Any, attribute: str, fast: Callable[..., Any]) -> None:
        self.name = f"{_full_name(owner)}.{attribute}"
        self.function = inspect.unwrap(getattr(owner, attribute, _ABSENT))  # type: ignore[arg-type]
        if not isinstance(self.function, FunctionType) or self.function.__closure__:
            raise Misfit(f"{self.name} is missing, or is no plain function")
        host = inspect.signature(self.function)
        try:
            inspect.signature(fast).bind(**host.parameters)
        except TypeError as error:
            raise Misfit(f"{self.name} has other parameters than expected ({error})") from None
        self.original = FunctionType(self.function.__code__, self.function.__globals__)
        _copy_code(self.function, self.original)
        self.original.__annotations__ = self.function.__annotations__
        self.call = _chooser(self.original, fast, host.parameters.values())

    def apply(self) -> None:
        _copy_code(_trampoline, self.function)
        self.function.__kwdefaults__ = {"_fastdet_call": self.call}
        self.function.__wrapped__ = self.original

    def undo(self) -> None:
        _copy_code(self.original, self.function)
        del self.function.__wrapped__


def _trampoline(*args: Any, _fastdet_call: Callable[..., Any], **kwargs: Any) -> Any:
    return _fastdet_call(args, kwargs)  # runs among the host's globals, so it can name none of this module's


def _copy_code(source: Any, target: Any) -> None:
    target.__code__ = source.__code__
    target.__defaults__, target.__kwdefaults__ = source.__defaults__, source.__kwdefaults__


def _chooser(
    original: Callable[..., Any], fast: Callable[..., Any], parameters: Iterable[inspect.Parameter]
) -> Callable[..., Any]:
    names = tuple(parameter.name for parameter in parameters)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        values = {**defaults, **given}
        well_formed = len(given) == len(args) + len(kwargs) and set(values) == set(names)
        result = fast(**values) if well_formed and covered(list(values.values())) else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


@torch.compiler.assume_constant_result  # in torch 2.10, dynamo takes is_exporting() to be always true
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def covered(arguments: Iterable[Any]) -> bool:
    """Whether the kernels take these arguments. A traced or exported graph keeps the host's ops, to run anywhere."""
    exporting = _is_exporting()
    return not (torch.jit.is_tracing() or exporting) and all(map(_plain, arguments))


def _plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_plain, value))
    if isinstance(value, torch.Tensor):
        return (value.is_cpu or value.is_cuda) and not value.is_quantized
    return not isinstance(value, torch.fx.Proxy)


def _full_name(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, ModuleType) else f"{owner.__module__}.{owner.__qualname__}"
