import multiprocessing

import pytest

from tests.training import toy


@pytest.fixture(autouse=True)
def _toy_model():
    toy.register()


@pytest.fixture(scope="session")
def processes():
    """Starts processes that have torch imported already, from a parent that has no threads to lose in a fork."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastdet.training", "fastdet.cli.main", "torch._dynamo", "timm", "pytest"])
    return context
