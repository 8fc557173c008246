"""Marks for the tests that need compiled mmcv or MMDetection. With FASTDET_REQUIRE_PEERS=1 they fail and never skip."""

import os

import pytest

from harness.machine import installed


def _needs(name, *modules):
    missing = not all(map(installed, modules))
    return pytest.mark.skipif(missing and os.environ.get("FASTDET_REQUIRE_PEERS") != "1", reason=f"needs {name}")


needs_mmcv = _needs("mmcv with its compiled ops, which mmcv-lite lacks", "mmcv._ext")
needs_mmdet = _needs("MMDetection and compiled mmcv", "mmcv._ext", "mmdet")
