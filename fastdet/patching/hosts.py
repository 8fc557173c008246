"""Patches a host as its modules are imported: wholly, or not at all.

The module `fastdet.patching.<host>` has `PARTS`, which maps a module's name to a function. Once that module is
imported, the function gets it and returns its changes. This file imports neither torch nor a host, so a script can
still set up its environment before they load.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from fastdet.patching.changes import Change, Part

# Each host, and the package whose import starts its patch.
HOSTS = {
    "mmdet": "mmengine",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "ultralytics": "ultralytics",
}


class Host:
    """One host's patch, from `start` to `stop`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.changes: list[Change] = []
        self.refusal: str | None = None
        self.stopped = False

    def start(self) -> None:
        register_post_import_hook(self._follow_parts, HOSTS[self.name])

    def stop(self) -> None:
        self.stopped = True
        while self.changes:
            self.changes.pop().undo()

    def import_parts(self) -> None:
        importlib.import_module(HOSTS[self.name])
        for name in self._parts():
            if not self.stopped:
                with contextlib.suppress(ModuleNotFoundError):  # not every version has every part
                    importlib.import_module(name)

    def _parts(self) -> "dict[str, Part]":
        return importlib.import_module(f"fastdet.patching.{self.name}").PARTS

    def _follow_parts(self, package: ModuleType) -> None:
        for name, part in ({} if self.stopped else self._parts()).items():
            register_post_import_hook(functools.partial(self._apply, part), name)

    def _apply(self, part: "Part", module: ModuleType) -> None:
        from fastdet.patching.changes import Misfit

        try:
            changes = [] if self.stopped else list(part(module))
        except (Misfit, AttributeError, ImportError) as error:  # the last two: the host has moved something
            self.stop()
            self.refusal = str(error)
            warnings.warn(f"fastdet leaves {self.name} unpatched: {error}", stacklevel=1)
            return
        for change in [] if self.stopped else changes:  # a part's own imports may have met a misfit
            change.apply()
            self.changes.append(change)


active: dict[str, Host] = {}


def start(names: Iterable[str]) -> list[Host]:
    """Starts the hosts that are not yet patched, and returns those."""
    fresh = [Host(name) for name in dict.fromkeys(names) if name not in active]
    for host in fresh:
        active[host.name] = host
        host.start()
    return fresh


def stop(hosts: Iterable[Host]) -> None:
    for host in list(hosts):
        host.stop()
        if active.get(host.name) is host:
            del active[host.name]
