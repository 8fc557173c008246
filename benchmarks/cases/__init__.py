"""The cases of the suite `ops`, by name."""

from cases import (
    assignment,
    attention,
    convolution,
    fusion,
    losses,
    overlaps,
    preparation,
    roi_align,
    rotated,
    suppression,
)

_MODULES = suppression, roi_align, attention, overlaps, rotated, losses, fusion, convolution, preparation, assignment
CASES = {case.name: case for module in _MODULES for case in module.CASES}
