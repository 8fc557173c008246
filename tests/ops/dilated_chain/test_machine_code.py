import pytest

from tests.toolchain.cuda import disassembly


@pytest.mark.parametrize(
    ("kernel", "accesses"),
    [
        ("measure_kernel<float", ["LDG.E.128"]),
        ("correct_kernel<float", ["LDG.E.128", "STG.E.128"]),
        ("taps_kernel<float, 4", ["LDG.E.128", "STG.E.128"]),
        ("forward_kernel<float", ["LDG.E.128", "LDS.128", "STG.E.128"]),
    ],
)
def test_accesses_are_16_bytes_wide(kernel, accesses):
    listings = [code for name, code in disassembly(90, "dilated_chain").items() if kernel in name]
    assert listings
    assert all(access in code for code in listings for access in accesses)
