"""Each op in plain PyTorch: its definition, and the oracle of the tests."""

from fastdet.ops.reference.dilated_chain import dilated_conv_chain as dilated_conv_chain
from fastdet.ops.reference.roi_align import multiscale_roi_align, roi_align
from fastdet.ops.reference.upsample_concat import upsample_concat

__all__ = [
    "multiscale_roi_align",
    "roi_align",
    "upsample_concat",
]
