import functools
import os
import warnings

import pytest

import fastdet
from tests.patching.watching import ALLOWS_NEW_RELEASES

os.environ["YOLO_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def _restore_libraries():
    yield
    fastdet.unpatch()


@functools.cache
def _refusals():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with fastdet.patch("torchvision") as patch:
            return patch.refused


@pytest.fixture
def known_torchvision():
    """For the tests that expect torchvision's routes to run."""
    if ALLOWS_NEW_RELEASES and _refusals():
        pytest.skip("this torchvision has new code: run python -m tests.patching.add_fingerprints torchvision")
