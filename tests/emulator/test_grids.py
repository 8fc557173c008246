import torch

from fastdet import ops
from tests.emulator import grids


def test_the_page_lists_the_grids_that_the_kernels_launch(emulator):
    (published,) = grids.TABLE.findall(grids.PAGE.read_text("utf-8"))
    assert published == grids.table(emulator), "run python -m tests.emulator.grids"


def test_the_number_of_multiprocessors_reaches_the_grids_and_is_put_back(emulator):
    def blocks():
        with emulator.dry_run() as launches:
            ops.upsample_concat([torch.empty(1, 64, 19, 19)], 38)
        return launches[0].blocks

    usual = blocks()
    with emulator.multiprocessors(132):
        assert blocks() > usual
    assert blocks() == usual
