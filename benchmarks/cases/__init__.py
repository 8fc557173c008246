"""What ops.py times, by name."""

from cases import detectors, fusion, losses, roi_align, suppression

CASES = {case.name: case for module in (suppression, roi_align, losses, fusion, detectors) for case in module.CASES}
