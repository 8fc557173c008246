import os

import pytest

import fastdet

os.environ["YOLO_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def _restore_hosts():
    yield
    fastdet.unpatch()
