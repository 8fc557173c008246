"""The figures that tables show, in the order of their columns."""

import math
from collections.abc import Callable
from typing import NamedTuple


def number(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}" if rounded else "0"


class Figure(NamedTuple):
    label: str
    show: Callable[[float], str] = number


_count, _share, _three_places = "{:,.0f}".format, "{:.0%}".format, "{:.3f}".format

FIGURES = {
    "ap50": Figure("AP50", _three_places),
    "ap": Figure("AP", _three_places),
    "kept_ap50": Figure("Share of AP50 kept", _share),
    "ap50_lead": Figure("Lead in AP50", _three_places),
    "fps": Figure("FPS"),
    "kept_fps": Figure("Share of the model's FPS", _share),
    "median_ms": Figure("Wall ms"),
    "p95_ms": Figure("p95 ms"),
    "host_ms": Figure("Host ms"),
    "device_ms": Figure("Device ms"),
    "busy": Figure("Device busy", _share),
    "network_ms": Figure("Network ms"),
    "postprocess_ms": Figure("Post-processing ms"),
    "cpu_seconds": Figure("CPU seconds"),
    "microseconds": Figure("µs"),
    "cycles": Figure("Simulated cycles", _count),
    "speedup": Figure("Over mmcv's kernels", "{:.2f}×".format),
    "share_of_copy": Figure("Share of a copy's rate", _share),
    "share_of_peak": Figure("Share of the fp32 peak", _share),
    "launches": Figure("Launches", _count),
    "own_launches": Figure("The trainer's launches", _count),
    "waits": Figure("Waits", _count),
    "moved_mb": Figure("MB moved", _count),
    "saved_mib": Figure("Saved MiB"),
    "peak_mib": Figure("Peak MiB"),
    "memory_growth": Figure("Growth of memory", "{:.3f}×".format),
}
