"""For each library, `DRAWS`: the functions that draw calls of its routes, for `tests.patching.differential`."""

import pkgutil
import sys


def target_of(route):
    return pkgutil.resolve_name(route.target)


def owner_of(route):
    """The class whose method a route is."""
    module, path = route.target.split(":")
    return getattr(sys.modules[module], path.partition(".")[0])
