"""Patches a library as its modules are imported, one change at a time.

The module `fastdet.patching.<library>` lists its `CHANGES`. This file imports neither torch nor a library, so a script
can still set up its environment before they load.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterable
from types import ModuleType

from wrapt import register_post_import_hook

from fastdet.patching.changes import Change, Refusal, Session, say_unrouted
from fastdet.patching.usage import Row

# Each library, and the package whose import starts its patch.
LIBRARIES = {
    "mmdet": "mmengine",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "ultralytics": "ultralytics",
}


class Library:
    """One library's patch, from `start` to `stop`."""

    def __init__(self, name: str, verify: bool) -> None:
        self.name, self.session = name, Session(verify)
        self.applied: list[Change] = []
        self.refused: dict[str, str] = {}
        self.stopped = False
        self._undoing = contextlib.ExitStack()

    def start(self) -> None:
        register_post_import_hook(self._follow_modules, LIBRARIES[self.name])

    def stop(self) -> None:
        self.stopped, self.applied = True, []
        self._undoing.close()

    def usage(self) -> list[Row]:
        for survey in [] if self.stopped else self.session.surveys:
            survey()
        return self.session.ledger.rows

    def import_modules(self) -> None:
        importlib.import_module(LIBRARIES[self.name])
        for change in changes_of(self.name):
            with contextlib.suppress(ModuleNotFoundError):  # not every release has every module
                importlib.import_module(change.module)

    def _follow_modules(self, package: ModuleType) -> None:
        for change in [] if self.stopped else changes_of(self.name):
            register_post_import_hook(functools.partial(self._apply, change), change.module)

    def _apply(self, change: Change, module: ModuleType) -> None:
        if self.stopped or not change.is_needed():
            return
        try:
            self._undoing.enter_context(change.applied(self.session))
        except Refusal as refusal:
            self.refused[change.name] = str(refusal)
            self.session.ledger.add(Row(change.name, "refused", str(refusal)))
            say_unrouted(change.name, str(refusal))
        else:
            self.applied.append(change)


active: dict[str, Library] = {}


def changes_of(name: str) -> list[Change]:
    return importlib.import_module(f"fastdet.patching.{name}").CHANGES


def start(names: Iterable[str], verify: bool) -> list[Library]:
    """Starts the libraries that are not yet patched, and returns those."""
    fresh = [Library(name, verify) for name in dict.fromkeys(names) if name not in active]
    for library in fresh:
        active[library.name] = library
        library.start()
    return fresh


def stop(libraries: Iterable[Library]) -> None:
    for library in list(libraries):
        library.stop()
        if active.get(library.name) is library:
            del active[library.name]
