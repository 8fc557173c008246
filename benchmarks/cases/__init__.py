"""What ops.py times, by name."""

from cases import attention, convolution, detectors, fusion, losses, overlaps, roi_align, suppression

_MODULES = suppression, roi_align, attention, overlaps, losses, fusion, convolution, detectors
CASES = {case.name: case for module in _MODULES for case in module.CASES}
