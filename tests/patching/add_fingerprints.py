"""Compares a library's routes with its installed release, and adds the fingerprints of the functions that pass.

    python -m tests.patching.add_fingerprints LIBRARY [--draws N]

Read what changed in each new function too: drawn arguments cannot reach a branch that nobody knows of.
"""

import argparse
import contextlib
import importlib
import json
import os
import sys

from fastdet.patching import fingerprints
from fastdet.patching.libraries import LIBRARIES
from tests.patching import differential


def installed_code(route):
    found = fingerprints.Inspection([route.target], innermost=True).found | fingerprints.Inspection(route.helpers).found
    return {(name, fingerprint) for name, own in found.items() for fingerprint in own}


def release(name):
    package = name.partition(":")[0].partition(".")[0]
    return f"{package} {sys.modules[package].__version__.partition('+')[0]}"


def present_routes(library):
    differential.draws_of(library)
    routes = []
    for route in differential.routes_of(library):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(route.module)
            routes.append(route)
    return routes


def add(library, count):
    """Returns the names of the routes that failed. A function is added only if every route that rests on it passed."""
    routes, known = present_routes(library), fingerprints.known()
    code = {route: installed_code(route) for route in routes}
    new = {route: {each for each in own if each[1] not in known.get(each[0], {})} for route, own in code.items()}
    for name, fingerprint in set().union(*new.values()):  # trusted in this process, so that the routes can be tried
        if fingerprint != fingerprints.UNREADABLE:
            known.setdefault(name, {})[fingerprint] = release(name)
    failed = []
    for route in filter(new.get, routes):
        try:
            differential.compare(library, route, count)
            print(f"passed: {route.name}")
        except AssertionError as error:
            print(f"FAILED: {route.name}: " + " ".join(str(error).split()))
            failed.append(route)
    for name, fingerprint in set().union(*(new[route] for route in failed)):
        known.get(name, {}).pop(fingerprint, None)
    kept = {name: own for name, own in sorted(known.items()) if own}
    fingerprints.FILE.write_text(json.dumps(kept, indent=1) + "\n", encoding="utf-8")
    print(f"{sum(not own for own in new.values())} of {len(routes)} routes had nothing new.")
    return [route.name for route in failed]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--draws", type=int, default=1000, help="calls for each route (default: 1000)")
    arguments = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "1"
    sys.path.append(str(fingerprints.FILE.parents[2] / "benchmarks"))
    sys.exit(bool(add(arguments.library, arguments.draws)))
