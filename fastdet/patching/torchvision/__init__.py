"""torchvision: its ops, and on a CPU its detectors' convolutions."""

from collections.abc import Iterator
from types import ModuleType

from fastdet.patching.changes import Change, require_version
from fastdet.patching.torchvision import calls, convolutions


def _changes(torchvision: ModuleType) -> Iterator[Change]:
    require_version(torchvision, ">=0.25,<0.30")
    yield from calls.changes(torchvision)
    yield from convolutions.changes(torchvision)


PARTS = {"torchvision": _changes}
