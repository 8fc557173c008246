"""Turns what a program and a simulator print into a row of results."""

import re
from collections import defaultdict
from typing import Any

Row = dict[str, Any]

NAMES = {"ours": "fastdet", "peer": "mmcv", "copy": "the copy"}
COUNTERS = {"gpu_sim_cycle": "cycles", "gpu_sim_insn": "instructions"}


def read_row(case: str, text: str, status: int, simulated: bool) -> Row:
    """A row has times only if the program finished and all its results were right. Otherwise it has `error`."""
    times: dict[str, float] = {}
    launches: dict[str, list[Row]] = defaultdict(list)
    row: Row = {"case": case}
    running, done = None, False
    for line in text.splitlines():
        match line.split():
            case ["@begin", name]:
                running = name
            case ["@end", _]:
                running = None
            case ["kernel_name", "=", kernel, *_] if running:
                launches[running].append({"kernel": kernel})
            case [counter, "=", value] if running and counter in COUNTERS and launches[running]:
                launches[running][-1][COUNTERS[counter]] = int(value)
            case ["@right", name] if launches[name] and all("cycles" in each for each in launches[name]):
                times[name] = sum(launch["cycles"] for launch in launches[name])
            case ["@time", name, value]:
                times[name] = float(value)
            case ["@wrong", name, *words]:
                doubt = " (the simulator has faults of its own)" if simulated else ""
                return row | {"error": f"wrong result from {NAMES[name]}: {' '.join(words)}{doubt}"}
            case ["@error", *words]:
                return row | {"error": " ".join(words)}
            case ["@input", *words]:
                row["input"] = " ".join(words)
            case ["@done"]:
                done = True
    if status or not done or "ours" not in times:
        culprit = "the simulator" if simulated else "the program"
        return row | {"error": f"{culprit} failed with exit status {status}: {_last_words(text)}"}
    return row | _figures(times, simulated) | ({"launches": launches["ours"]} if simulated else {})


def _figures(times: dict[str, float], simulated: bool) -> Row:
    unit, ours = "cycles" if simulated else "microseconds", times["ours"]
    row: Row = {unit: ours}
    if "peer" in times:
        row |= {"speedup": times["peer"] / ours, f"peer_{unit}": times["peer"]}
    for yardstick in times.keys() & {"copy", "peak"}:
        row |= {"share": times[yardstick] / ours, "share_of": yardstick}
    return row


def _last_words(text: str) -> str:
    """The last complaint, or else the last line."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["it printed nothing"]
    return [lines[-1], *(line for line in lines if re.search(r"error|assert|not found", line, re.IGNORECASE))][-1]
