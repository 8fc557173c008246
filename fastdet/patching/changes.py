"""What a library's patch is made of. This file imports neither torch nor a library."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from fastdet.patching.usage import Ledger


class Refusal(Exception):
    """The code that a change is for is not code that it was checked against. The message says which."""


@dataclass(frozen=True)
class Session:
    """What the changes to one library share while it is patched."""

    verify: bool = False
    ledger: Ledger = field(default_factory=Ledger)
    surveys: list[Callable[[], None]] = field(default_factory=list)  # each adds notes just before a report


class Change(Protocol):
    """Something that holds from the import of `module` until the patch is undone."""

    @property
    def name(self) -> str: ...

    @property
    def module(self) -> str: ...

    def is_needed(self) -> bool: ...

    def applied(self, session: Session) -> AbstractContextManager[object]: ...


@dataclass(frozen=True)
class Repair:
    """Supplies what a library lacks beside today's packages. Doing a function's work takes a `Route` instead."""

    name: str
    module: str
    context: Callable[[], AbstractContextManager[object]]
    is_needed: Callable[[], bool] = lambda: True

    def applied(self, session: Session) -> AbstractContextManager[object]:
        return self.context()


def dotted(target: str) -> str:
    """The name that users see for `module:path`."""
    return target.replace(":", ".")


def say_unrouted(name: str, reason: str) -> None:
    """Warns in one line, without the line of source that `warnings.warn` would add."""
    warnings.warn_explicit(f"{name} runs as its owner wrote it, because {reason}", UserWarning, "fastdet", 0)
