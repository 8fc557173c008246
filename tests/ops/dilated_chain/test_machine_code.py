import pytest

from tests.toolchain.cuda import disassembly


@pytest.mark.parametrize(
    ("kernel", "accesses"),
    [
        ("measure_kernel<float, true", ["LDG.E.128"]),
        ("correct_kernel<float, true", ["LDG.E.128", "STG.E.128"]),
        ("taps_backward_kernel<float, 4", ["LDG.E.128", "STG.E.128"]),
        ("forward_kernel<float", ["LDG.E.128", "LDS.128", "STG.E.128"]),
        ("input_gradient_kernel<float, true", ["LDG.E.128", "STS.128", "LDS.128", "STG.E.128"]),
        ("weight_gradient_kernel<float", ["LDG.E.128", "STS.128", "LDS.128"]),
        ("grow_kernel<float, true", ["LDG.E.128.CONSTANT"]),
    ],
)
def test_accesses_are_16_bytes_wide(kernel, accesses):
    listings = [code for name, code in disassembly(90, "dilated_chain").items() if kernel in name]
    assert listings
    assert all(access in code for code in listings for access in accesses)
