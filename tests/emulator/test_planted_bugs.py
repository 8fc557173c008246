"""The emulator is only worth having if it fails where a GPU would."""

import pytest
import torch
from torch.testing import assert_close

from tests import builds, emulator
from tools import toolchain

BUGS = {
    "missing barrier": (AssertionError, "not close"),
    "unwritten output": (AssertionError, "nan"),
    "unwritten shared memory": (AssertionError, "nan"),
    "store past the output": (RuntimeError, "out-of-bounds store to global"),
    "store before the output": (RuntimeError, "out-of-bounds store to global"),
    "store past shared memory": (RuntimeError, "out-of-bounds store to shared"),
    "misaligned vector load": (RuntimeError, "misaligned access"),
    "barrier skipped by one thread": (RuntimeError, "divergent barrier"),
    "two different barriers": (RuntimeError, "divergent barrier"),
    "shuffle skipped by one lane": (RuntimeError, "incomplete warp"),
    "partial shuffle mask": (RuntimeError, "incomplete warp mask"),
    "empty grid": (RuntimeError, "empty grid"),
    "too large a grid": (RuntimeError, "grid over the limit"),
    "too large a block": (RuntimeError, "block over the limit"),
    "too much shared memory": (RuntimeError, "shared memory over the limit"),
}


@pytest.fixture(scope="module")
def planted():
    module = builds.load(emulator.describe(toolchain.find_torch(), "_planted", [emulator.HERE / "planted.cu"]))
    library = torch.library.Library("fastdet", "FRAGMENT")
    library.define("planted(Tensor input, int bug) -> Tensor")
    with builds.using(module):
        yield emulator.Emulator(module)


def compare_with_reference(bug):
    values = torch.randn(8, 256)
    assert_close(torch.ops.fastdet.planted(values, bug), values + values.sum(1, keepdim=True), rtol=0, atol=1e-4)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_and_the_sound_kernel_then_passes(planted, bug):
    error, message = BUGS[bug]
    with pytest.raises(error, match=message):
        compare_with_reference(1 + list(BUGS).index(bug))
    planted.reset()
    compare_with_reference(0)
    assert planted.launches == 1
