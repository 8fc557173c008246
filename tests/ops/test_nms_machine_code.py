import re

import pytest

from tests.toolchain import cuda


def kernels(name):
    return [code for full_name, code in cuda.disassembly(90, "nms").items() if f"{name}<float, float" in full_name]


@pytest.mark.parametrize("name", ["test_pairs_kernel", "hard_class_kernel"])
def test_a_rival_is_one_load_from_shared_memory(name):
    (code,) = kernels(name)
    assert len(re.findall(r"\bLDS\.128\b", code)) >= 16  # two loops, of eight boxes per iteration


@pytest.mark.parametrize("name", ["hard_class_kernel", "soft_class_kernel"])
def test_no_atomic_is_a_loop_or_adds_floats(name):
    (code,) = kernels(name)
    atomics = re.findall(r"\b(?:ATOM[GS]?|REDG?)\.\S+", code)
    assert atomics and not [each for each in atomics if re.search("CAS|F32", each)]
