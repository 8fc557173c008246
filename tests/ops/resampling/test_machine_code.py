import re

import pytest

from tests.toolchain.cuda import disassembly

PACKS = {"float": 4, "double": 2, "c10::Half": 8, "c10::BFloat16": 8}


def widths(code, instruction):
    """The sizes in bytes of a kernel's global loads (LDG) or stores (STG)."""
    found = set()
    for modifiers in re.findall(rf"\b{instruction}(\.\S+)", code):
        bits = re.search(r"\.[US]?(8|16|64|128)\b", modifiers)
        found.add(int(bits[1]) // 8 if bits else 4)
    return found


def kernel(folder, name):
    (code,) = (code for full_name, code in disassembly(90, folder).items() if name in full_name)
    return code


@pytest.mark.parametrize("dtype", PACKS)
def test_channels_last_upsampling_moves_nothing_but_16_bytes_at_a_time(dtype):
    for name in f"strip_kernel<{dtype}, true, false>", f"strip_kernel<{dtype}, true, true>":
        code = kernel("upsample_concat", name)
        assert widths(code, "LDG") == widths(code, "STG") == {16}


@pytest.mark.parametrize(("dtype", "pack"), PACKS.items())
def test_nchw_upsampling_copies_16_bytes_at_a_time(dtype, pack):
    for name in f"strip_kernel<{dtype}, false, false>", f"strip_kernel<{dtype}, false, true>":
        code = kernel("upsample_concat", name)
        assert widths(code, "LDG") == widths(code, "STG") == {16, 16 // pack}


@pytest.mark.parametrize(("dtype", "pack"), PACKS.items())
def test_roi_align_moves_features_in_packs_with_no_float_atomics(dtype, pack):
    packed, nchw = (kernel("roi_align", f"pool_kernel<{dtype}, {flag}>") for flag in ("true", "false"))
    backward = kernel("roi_align", f"backward_kernel<{dtype}>")
    assert 16 in widths(packed, "LDG") and widths(packed, "STG") == {16}
    assert 16 in widths(backward, "LDG") & widths(backward, "STG")
    assert (8 if pack == 8 else 16) in widths(nchw, "LDG")  # four pixels, since few maps' widths are multiples of 8
    assert not re.search(r"\b(ATOM[GS]?|REDG?)\.\S*(CAS|F16|F32|F64)", backward)  # it only counts finished blocks


@pytest.mark.parametrize("dtype", ["c10::Half", "c10::BFloat16"])
def test_half_precision_attention_reads_16_bytes_at_a_time(dtype):
    forward, backward = (
        kernel("deformable_attention", f"{name}_kernel<{dtype}, 8>") for name in ("attend", "differentiate")
    )
    assert 16 in widths(forward, "LDG") & widths(forward, "STG") & widths(backward, "LDG")
