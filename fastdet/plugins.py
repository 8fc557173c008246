"""Loads the families of detectors that other installed packages provide."""

import warnings
from importlib.metadata import entry_points

GROUP = "fastdet.models"


def load_plugins() -> None:
    """Imports the module of each entry point in the group `fastdet.models`, which registers its models.

    The `fastdet` command does this as it starts. A module that fails is a warning, so that the rest still run.
    """
    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except Exception as error:
            warnings.warn(f"the models of {entry.value} are left out, as importing it failed: {error!r}", stacklevel=2)
