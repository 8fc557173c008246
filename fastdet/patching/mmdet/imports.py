"""What MMDetection needs before it imports and reads its configs beside today's packages."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace

from fastdet.patching.changes import Change, Route, Swap, require_version
from fastdet.patching.mmdet import stand_in


class _StandIn(Swap):
    def apply(self) -> None:
        super().apply()
        sys.modules[self.name] = self.value

    def undo(self) -> None:
        super().undo()
        del sys.modules[self.name]


def provide_extension(version: ModuleType) -> Iterator[Change]:
    """mmcv-lite has no `_ext`, and one that was compiled for another torch does not load."""
    require_version(_package(version), ">=2.1,<2.3")
    try:
        importlib.import_module("mmcv._ext")
    except ImportError as error:
        stand_in.absence = str(error)
        yield _StandIn(sys.modules["mmcv"], "_ext", stand_in)
    if "mmdet" not in sys.modules:
        sys.modules.pop("mmdet.version", None)  # left by an import that failed, and would not be imported again


def accept_mmcv(version: ModuleType) -> Iterator[Change]:
    """MMDetection 3.3 runs on mmcv 2.2, but is about to assert an older one. Only that check sees another version."""
    require_version(_package(version), "==3.3.*")
    mmdet = sys.modules["mmdet"]
    if not hasattr(mmdet, "mmcv_version") and mmdet.mmcv.__version__.startswith("2.2."):
        yield Swap(mmdet, "mmcv", SimpleNamespace(__version__="2.1.0"))


def find_packages(utils: ModuleType) -> Iterator[Change]:
    """A config that inherits from `mmdet::...` is found through `pkg_resources`, which setuptools has dropped."""
    if not importlib.util.find_spec("pkg_resources"):
        yield Route(utils, "is_installed", lambda package: _folder(package) is not None)
        yield Route(utils, "get_installed_path", _installed_path)


def _installed_path(package: str) -> str:
    if folder := _folder(package):
        return folder
    raise ModuleNotFoundError(f"{package} is not installed", name=package)


def _folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def _package(version: ModuleType) -> ModuleType:
    """The package of a `version` module, as far as `require_version` reads it. The real one is still importing."""
    package = ModuleType(str(version.__package__))
    vars(package)["__version__"] = version.__version__
    return package
