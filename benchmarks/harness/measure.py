"""Measures a `Work`: checks every contender's output, times them in turns, and on a GPU profiles them."""

import gc
import traceback
from typing import Any

from harness.activity import gpu_activity
from harness.case import ONNX, Contender, Work
from harness.checks import Mismatch
from harness.machine import floor_ms
from harness.memory import MIB, peak_after_warm_up
from harness.results import COPY, FLOOR, OURS, Entry, Result
from harness.timing import interleave, wall_seconds

PROFILED_MS, PROFILED_CALLS = 20, 10  # the most of each, for one contender


def measure(work: Work, result: Result) -> None:
    """Adds an entry to `result` for each contender. One that fails or disagrees has an error in place of figures."""
    setting, ready = work.setting, _check_all(work, result)

    def clock(contender: Contender) -> float:
        with contender.context():
            return wall_seconds(contender.call, setting.device, cold=work.moved_bytes > 0)

    if setting.device.type == "cuda":
        for contender, _ in ready:  # the checks emptied the allocator's cache
            clock(contender)
    gc.freeze()  # or a full collection, which takes longer than most calls, would land in somebody's turn
    timings = interleave([contender for contender, _ in ready], clock, setting.seconds, min_rounds=setting.rounds)
    for (_, entry), figures in zip(ready, timings, strict=True):
        entry.figures |= figures | ({"fps": work.images * 1e3 / figures["mean_ms"]} if work.images else {})
    for contender, entry in ready:
        try:
            entry.figures |= contender.extra(entry) if contender.extra else {}
        except Exception as error:
            entry.error = describe(error)
    if work.moved_bytes:
        floor = floor_ms(work.moved_bytes, work.flops, setting.device, setting.dtype)
        measures = ["median_ms", "device_ms"] if setting.device.type == "cuda" else ["median_ms"]
        result.entries.append(Entry(FLOOR, figures=dict.fromkeys(measures, floor)))


def profile(work: Work, result: Result) -> None:
    """Splits each timed entry's wall time into the GPU's work and the rest, for which the GPU waits for the host."""
    entries = {(entry.library, entry.variant): entry.figures for entry in result.entries}
    for contender in work.contenders:
        if figures := entries.get((contender.library, contender.variant)):
            calls = min(max(1, int(PROFILED_MS / figures["median_ms"])), PROFILED_CALLS)
            with contender.context():
                figures |= gpu_activity(contender.call, calls, cold=work.moved_bytes > 0)
            figures["host_ms"] = max(0, figures["median_ms"] - figures["device_ms"])
            figures |= {"busy": min(1, figures["device_ms"] / figures["median_ms"])} if work.images else {}


def describe(error: Exception) -> str:
    """One line for the results. An error that is no mismatch also gets its traceback, on stderr."""
    if isinstance(error, Mismatch):
        return f"the outputs differ: {error}"
    traceback.print_exception(error, limit=-6)
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _check_all(work: Work, result: Result) -> list[tuple[Contender, Entry]]:
    """Each contender's first calls: they warm it up, show its memory, and are compared with fastdet's first variant."""
    ready: list[tuple[Contender, Entry]] = []
    expected: Any = None
    for contender in sorted(work.contenders, key=lambda contender: contender.library != OURS):
        if contender.library != OURS and not ready:
            break
        result.entries.append(entry := Entry(contender.library, contender.variant))
        try:
            with contender.context():
                output, peak_bytes = peak_after_warm_up(contender.call, work.setting.device, contender.set_up)
            if not ready:
                expected = output
            elif contender.library != COPY:
                work.check(expected, output)
        except Exception as error:  # a peer may have no kernel for this dtype or GPU, no compiler, or too little memory
            entry.error = describe(error)
            if contender.library == OURS or isinstance(error, Mismatch):
                result.error = f"{entry.name}: {entry.error}"
            continue
        if contender.library != ONNX:  # it has its own allocator
            entry.figures["peak_mib"] = peak_bytes / MIB
        ready.append((contender, entry))
    return ready
