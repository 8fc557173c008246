"""Routes the performance-critical calls of torchvision, MMDetection, Ultralytics and transformers to fastdet's ops."""

import importlib.util
from collections.abc import Sequence

from fastdet.errors import FastdetError
from fastdet.patching import libraries as _libraries
from fastdet.patching.libraries import LIBRARIES, Library
from fastdet.patching.report import describe
from fastdet.patching.usage import Row

__all__ = ["Patch", "Row", "patch", "unpatch"]


class Patch:
    """What `patch` did, kept up to date as more of a library is imported. As a context manager it is undone at the end.

    Args:
        names: The libraries, which `patch` has checked.
        verify: As for `patch`.
    """

    def __init__(self, names: Sequence[str], verify: bool = False) -> None:
        for name in names:
            if verify and name in _libraries.active and not _libraries.active[name].session.verify:
                raise FastdetError(f"{name} is already patched without verify; call fastdet.unpatch() first")
        self._started = _libraries.start(names, verify)
        self._libraries = [_libraries.active[name] for name in dict.fromkeys(names)]

    @property
    def replaced(self) -> list[str]:
        """The full names of what is replaced at this moment. `report` tells which of them have run."""
        return [change.name for library in self._libraries for change in library.applied]

    @property
    def refused(self) -> dict[str, str]:
        """For each library with functions that fastdet does not know, a line for each route that was left out."""
        return {library.name: "\n".join(_refusals(library)) for library in self._libraries if library.refused}

    @property
    def usage(self) -> list[Row]:
        """Where this process's routed calls have run since their library was patched, and how often."""
        return [row for library in self._libraries for row in library.usage()]

    def report(self) -> str:
        """`usage` as the text that `fastdet run --report` prints."""
        return describe(self.usage)

    def undo(self) -> None:
        """Restores the libraries that this call patched. Those that an earlier call patched stay patched."""
        _libraries.stop(self._started)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return "\n".join(f"{each.name}: {_state(each)}" for each in self._libraries) or "no library is installed"


def patch(*libraries: str, verify: bool = False) -> Patch:
    """Routes other libraries' detection ops to fastdet, before or after the libraries are imported.

    A library that is already patched stays as it is.

    A call that fastdet does not cover goes to the original. A function whose code fastdet was not checked against is
    left as it is, with a warning.

    Args:
        *libraries: Any of `"mmdet"`, `"torchvision"`, `"transformers"` and `"ultralytics"`. These are imported at once.
            By default every installed one is patched, each when the program imports it.
        verify: Runs each routed call on both fastdet and the original, returns the original's result, and records how
            they compare.

    Returns:
        A `Patch`, which lists what was replaced and what has run, and can undo the changes.
    """
    result = Patch(installed(libraries), verify)
    for name in libraries:
        _libraries.active[name].import_modules()
    return result


def unpatch(*libraries: str) -> None:
    """Restores the `libraries`, named as for `patch`. By default, all that are patched."""
    _require_known(libraries)
    _libraries.stop(library for name, library in _libraries.active.items() if name in libraries or not libraries)


def installed(names: Sequence[str]) -> list[str]:
    """The `names`, which must be those of installed libraries, or with none given every installed library."""
    _require_known(names)
    found = [name for name in names or LIBRARIES if importlib.util.find_spec(LIBRARIES[name])]
    if missing := [name for name in names if name not in found]:
        raise FastdetError(f"cannot patch {missing[0]}: the package {LIBRARIES[missing[0]]} is not installed")
    return found


def _require_known(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in list(LIBRARIES)]:
        raise FastdetError(f"there is no patch for {unknown[0]!r}; the libraries are {', '.join(LIBRARIES)}")


def _refusals(library: Library) -> list[str]:
    return [f"{name} is not routed, because {reason}" for name, reason in library.refused.items()]


def _state(library: Library) -> str:
    if library.stopped:
        return "restored"
    lines = [*(change.name for change in library.applied), *_refusals(library)]
    return "".join(f"\n  {line}" for line in lines) or "waits for its import"
