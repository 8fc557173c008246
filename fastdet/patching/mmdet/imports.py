"""What MMDetection needs before it imports and reads its configs beside today's packages.

A `version` module is the moment at which its package is still importing, and can be helped to finish.
"""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fastdet.patching.changes import Repair
from fastdet.patching.coverage import require
from fastdet.patching.mmdet import stand_in
from fastdet.patching.routes import Route


def _lacks_extension() -> bool:
    """mmcv-lite has no `_ext`, and one that was compiled for another torch does not load."""
    if "mmdet" not in sys.modules:
        sys.modules.pop("mmdet.version", None)  # left by an import that failed, and would not be imported again
    try:
        importlib.import_module("mmcv._ext")
    except ImportError as error:
        stand_in.absence = str(error)
        return True
    return False


@contextlib.contextmanager
def _extension() -> Iterator[None]:
    names = vars(sys.modules["mmcv"])
    sys.modules["mmcv._ext"] = names["_ext"] = stand_in
    try:
        yield
    finally:
        del sys.modules["mmcv._ext"], names["_ext"]


def _would_refuse_mmcv() -> bool:
    """MMDetection 3.3 runs on mmcv 2.2, but is about to assert an older one."""
    names = vars(sys.modules["mmdet"])
    is_importing = "mmcv" in names and "mmcv_version" not in names
    versions = (sys.modules["mmdet.version"].__version__, names["mmcv"].__version__) if is_importing else ("", "")
    return versions[0].startswith("3.3.") and versions[1].startswith("2.2.")


@contextlib.contextmanager
def _older_mmcv() -> Iterator[None]:
    """Only that check sees another version."""
    names = vars(sys.modules["mmdet"])
    mmcv, names["mmcv"] = names["mmcv"], SimpleNamespace(__version__="2.1.0")
    try:
        yield
    finally:
        names["mmcv"] = mmcv


def _needs_pkg_resources() -> bool:
    """A config that inherits from `mmdet::...` is found through `pkg_resources`, which setuptools has dropped."""
    return "pkg_resources" in _IS_INSTALLED.original_code().co_names and not importlib.util.find_spec("pkg_resources")


def _covers_package(package: Any) -> None:
    require(isinstance(package, str), "package is not a string")


def _installed_path(package: str) -> str:
    if folder := _folder(package):
        return folder
    raise ModuleNotFoundError(f"{package} is not installed", name=package)


def _folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return str(Path(spec.origin).parent) if spec and spec.origin else None


_IS_INSTALLED = Route(
    "mmengine.utils:is_installed",
    _covers_package,
    lambda package: _folder(package) is not None,
    is_needed=_needs_pkg_resources,
)
CHANGES = [
    _IS_INSTALLED,
    Route("mmengine.utils:get_installed_path", _covers_package, _installed_path, is_needed=_needs_pkg_resources),
    Repair("mmcv._ext", "mmcv.version", _extension, _lacks_extension),
    Repair("mmdet.mmcv", "mmdet.version", _older_mmcv, _would_refuse_mmcv),
]
