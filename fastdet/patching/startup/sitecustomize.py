"""Patches the hosts that FASTDET_PATCH names, and then runs the `sitecustomize` that this one hides."""

import atexit
import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

if importlib.util.find_spec("fastdet"):  # the program may start a Python of another environment
    from fastdet.patching import Patch

    patched = Patch(os.environ.get("FASTDET_PATCH", "").split())
    if os.environ.get("FASTDET_PATCH_REPORT"):
        atexit.register(print, patched, file=sys.stderr)

del sys.modules["sitecustomize"]
importlib.import_module("sitecustomize")  # Python ignores the error if there is none
