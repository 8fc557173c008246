"""Patches the libraries that FASTDET_PATCH names, and then runs the `sitecustomize` that this one hides.

The program may start a Python of another environment, where fastdet is not installed.
"""

import atexit
import importlib
import importlib.util
import os
import sys


def _leave_for_report(suffix: str, text: str) -> bool:
    folder = os.environ.get("FASTDET_PATCH_REPORT", "")
    if os.path.isdir(folder):
        with open(os.path.join(folder, f"{os.getpid()}.{suffix}"), "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    return bool(folder)


def _patch(names: "list[str]") -> None:
    try:
        from fastdet.patching import Patch
    except ImportError as error:
        problem = f"{sys.executable} ran unpatched, because it cannot import fastdet: {error}"
        if not _leave_for_report("unpatched", problem) and any(map(importlib.util.find_spec, names)):
            print(f"fastdet: {problem}", file=sys.stderr)
    else:
        patch = Patch(names, verify=bool(os.environ.get("FASTDET_PATCH_VERIFY")))
        if _leave_for_report("started", ""):
            atexit.register(patch.report)  # for the notes that making a report adds


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_patch(os.environ.get("FASTDET_PATCH", "").split())
del sys.modules["sitecustomize"]
importlib.import_module("sitecustomize")  # Python ignores the error if there is none
