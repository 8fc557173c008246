import re

import pytest

from tests.ops.resampling.test_machine_code import kernel, widths
from tests.toolchain.cuda import disassembly


@pytest.mark.parametrize(("dtype", "size"), [("float", 16), ("c10::Half", 8)])
def test_the_focal_loss_moves_four_logits_at_a_time(dtype, size):
    forward, backward = (kernel("focal_loss", f"{name}_kernel<{dtype}, true") for name in ("forward", "backward"))
    assert size in widths(forward, "LDG") & widths(backward, "STG") and 16 in widths(forward, "STG")


def test_the_overlaps_read_boxes_whole_and_have_no_atomics():
    for name, code in disassembly(90, "box_iou").items():
        assert 16 in widths(code, "LDG") and not re.search(r"\b(ATOM[GS]?|REDG?)\.", code), name
