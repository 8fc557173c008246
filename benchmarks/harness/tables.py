"""Results as Markdown tables, padded so that they also read well in a terminal."""

import math
from collections.abc import Sequence

from harness.case import COPY, FLOOR
from harness.measure import Record


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def number(value: float | None) -> str:
    """At least three significant digits, and never an exponent. A dash for what was not measured."""
    if value is None:
        return "–"
    rounded = float(f"{value:.3g}")
    return f"{value:,.{max(0, 2 - math.floor(math.log10(rounded)))}f}" if rounded else "0"


def name_of(entry: Record) -> str:
    return f"{entry['library']} {entry['variant']}".strip()


def row_title(result: Record, row: Record) -> str:
    variant = row["ours"]["variant"]
    return f"{result['title']}, {variant}" if variant else result["title"]


def main_peer(row: Record) -> Record | None:
    """The peer that the row's target names, or else the fastest."""
    named = [
        target["against"] for target in row["targets"] if target["against"] and target["peer"] not in (COPY, FLOOR)
    ]
    return named[0] if named else min(row["peers"], key=lambda peer: peer["median_ms"], default=None)


def details(result: Record) -> str:
    """Every contender of one case."""
    lines = [f"{result['title']}: {result['size']}; floor {number(result['floor_ms'])} ms ({result['bound_by']})"]
    for entry in result["contenders"]:
        if entry["status"] == "ok":
            outcome = f"{_time(entry):>18} ms {number(entry['peak_mib']):>8} MiB {entry['calls']:>6} calls"
        else:
            outcome = f"{entry['status'].upper()}: {entry['reason']}"
        lines.append(f"  {name_of(entry):30}{outcome}")
    return "\n".join(lines)


def summary(results: Sequence[Record]) -> str:
    header = ["Work", "fastdet, ms", "Peer", "Peer, ms", "Speed-up", "Target", "Other peers", "Peak MiB", "÷ floor"]
    return markdown(header, [_summary_row(result, row) for result in results for row in result["rows"]])


def sweep(results: Sequence[Record]) -> str:
    """One line per variant, with a column for each scale."""
    scales = sorted({result["scale"] for result in results})
    lines: dict[str, dict[float, str]] = {}
    for result in results:
        for row in result["rows"]:
            ours, peer = row["ours"], main_peer(row)
            cell = f"{number(ours['median_ms'])} ms, {number(ours['peak_mib'])} MiB"
            if peer:
                cell += f"; {_speedup(ours, peer)} {peer['library']}"
            lines.setdefault(row_title(result, row), {})[result["scale"]] = cell
    rows = [[title, *(cells.get(scale, "") for scale in scales)] for title, cells in lines.items()]
    return markdown(["Work", *(f"{scale:g}× the size" for scale in scales)], rows)


def problems(results: Sequence[Record]) -> list[str]:
    """A line for each contender that was left out of the timing."""
    return [
        f"{result['title']}, {result['size']}: {name_of(entry)} was not timed ({entry['status']}): {entry['reason']}"
        for result in results
        for entry in result["contenders"]
        if entry["status"] != "ok"
    ]


def _summary_row(result: Record, row: Record) -> list[str]:
    ours, peer = row["ours"], main_peer(row)
    others = [other for other in row["peers"] if peer and name_of(other) != name_of(peer)]
    return [
        f"{row_title(result, row)}: {result['size']}",
        _time(ours),
        *([name_of(peer), _time(peer), _speedup(ours, peer)] if peer else ["none", "", ""]),
        "; ".join(map(_verdict, row["targets"])),
        ", ".join(f"{_speedup(ours, other)} {other['library']}" for other in others),
        " / ".join(number(entry["peak_mib"]) for entry in (ours, peer) if entry),
        number(row["times_floor"]),
    ]


def _time(entry: Record) -> str:
    """The median and half the interquartile range."""
    spread = (entry["q3_ms"] - entry["q1_ms"]) / 2 / entry["median_ms"]
    return number(entry["median_ms"]) + f" ±{spread:.0%}"


def _speedup(ours: Record, peer: Record) -> str:
    return f"{number(peer['median_ms'] / ours['median_ms'])}×"


def _verdict(target: Record) -> str:
    ratio, reached = target["ratio"], target["reached"]
    if reached is None:
        return f"{ratio:.3g}× {target['peer']}: not measured"
    outcome = "met" if target["met"] else "**missed**"
    if target["peer"] == COPY and target["measure"] == "median_ms":
        return f"within {1 / ratio:.3g}× of a copy: {outcome} ({1 / reached:.2f})"
    if target["peer"] == FLOOR:
        return f"{ratio:.0%} of copy bandwidth: {outcome} ({reached:.0%})"
    if target["measure"] == "saved_mib":
        return f"{1 / ratio:.0%} of the saved activations: {outcome} ({1 / reached:.0%})"
    if target["measure"] == "peak_mib":
        return f"{1 / ratio:.0%} of {target['peer']}'s memory: {outcome} ({1 / reached:.0%})"
    peer = name_of(target["against"]) if target["peer_variant"] else target["peer"]
    return f"{ratio:g}× {peer}: {outcome}"
