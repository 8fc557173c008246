"""Results as Markdown tables."""

from collections.abc import Iterable, Sequence

from harness.figures import FIGURES, number
from harness.results import FLOOR, OURS, Entry, Result

Row = dict[str, str]  # a cell for each heading
COMPACT = ("ops", "calls", "detectors", "hosts")  # the suites whose peers share fastdet's row


def markdown(rows: Sequence[Row], headings: Iterable[str], padded: bool = False) -> str:
    """Columns with no content are left out. Padding suits a terminal."""
    columns = [
        [cell.replace("|", r"\|") for cell in (heading, "---", *(row.get(heading, "") for row in rows))]
        for heading in headings
        if any(row.get(heading) for row in rows)
    ]
    if padded:
        columns = [
            [cell.ljust(max(map(len, column)), "-" if cell == "---" else " ") for cell in column] for column in columns
        ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def report(results: Sequence[Result], padded: bool = True) -> str:
    """For results of one suite, a table for each device and dtype, with where it came from and what went wrong."""
    parts = []
    for device, dtype in dict.fromkeys((result.device, result.dtype) for result in results):
        own = [result for result in results if (result.device, result.dtype) == (device, dtype)]
        compact = own[0].suite in COMPACT
        rows = [row for result in own for row in (_compact_rows if compact else _rows)(result)]
        headings = ["Work", "Contender", *(figure.label for figure in FIGURES.values())]
        headings += ["Fastest peer", "Its ms", "Speed-up", "In device time", "Other peers", "÷ floor", "Targets"]
        parts += [f"**{', '.join(filter(None, [device, dtype]))}**", markdown(rows, headings, padded)]
        parts.append("\n".join(f"- {line}" for line in [*_origins(own), *(p for r in own for p in _problems(r))]))
    return "\n\n".join(filter(None, parts))


def progress(result: Result) -> str:
    """Every contender of one case, and its notes."""
    lines = [f"{work(result)} ({result.dtype})"]
    for entry in result.entries:
        shown = [
            f"{figure.label} {figure.show(entry.figures[k])}" for k, figure in FIGURES.items() if k in entry.figures
        ]
        lines.append(f"  {entry.name:32}{entry.error or ', '.join(shown)}")
    for name, value in result.notes.items():
        lines += [f"  {name}: {each}" for each in (value if isinstance(value, list) else [value]) if each is not None]
    return "\n".join(lines + [f"  FAILED: {result.error}"] * bool(result.error))


def work(result: Result, variant: str = "") -> str:
    return ": ".join(filter(None, [", ".join(filter(None, [result.title, variant])), result.size]))


def ratio(value: float | None) -> str:
    return "" if value is None else f"{number(value)}×"


def _rows(result: Result) -> list[Row]:
    """A row for each contender, or for a timed peer its best variant."""
    peers = result.peers()
    slower = [e for e in result.entries if e not in peers and e.library in (peer.library for peer in peers)]
    rows: list[Row] = []
    for entry in (entry for entry in result.entries if entry.figures and entry not in slower):
        row = _cells(entry, FIGURES) | {"Contender": entry.name if len(result.entries) > 1 else ""}
        if entry.library == OURS:
            row |= {"Speed-up": ratio(result.speedup(entry)), "Targets": _verdicts(result, entry)}
        rows.append(row | {"Work": "" if rows else work(result)})
    return rows


def _compact_rows(result: Result) -> list[Row]:
    """A row for each of fastdet's variants."""
    rows, peers = [], result.peers()
    floor = next((entry.figures["median_ms"] for entry in result.entries if entry.library == FLOOR), None)
    for ours in result.ours:
        own_ms = ours.figures["median_ms"]
        peaks = [entry.figures.get("peak_mib") for entry in (ours, *peers[:1])]
        row = _cells(ours, ("median_ms", "host_ms", "device_ms")) | {
            "Work": work(result, ours.variant),
            FIGURES["peak_mib"].label: " / ".join(number(peak) for peak in peaks if peak is not None),
            "Speed-up": ratio(result.speedup(ours)),
            "In device time": ratio(result.speedup(ours, "device_ms")),
            "Other peers": ", ".join(f"{ratio(p.figures['median_ms'] / own_ms)} {p.library}" for p in peers[1:]),
            "÷ floor": number(ours.figures.get("device_ms", own_ms) / floor) if floor else "",
            "Targets": _verdicts(result, ours),
        }
        rows.append(row | ({"Fastest peer": peers[0].name, "Its ms": _cell(peers[0], "median_ms")} if peers else {}))
    return rows


def _cells(entry: Entry, keys: Iterable[str]) -> Row:
    return {FIGURES[key].label: _cell(entry, key) for key in keys if key in entry.figures}


def _cell(entry: Entry, key: str) -> str:
    has_spread = key == "median_ms" and "spread" in entry.figures
    return FIGURES[key].show(entry.figures[key]) + (f" ±{entry.figures['spread']:.0%}" if has_spread else "")


def _verdicts(result: Result, ours: Entry) -> str:
    own = [verdict for verdict in result.verdicts if verdict.variant == ours.variant]
    return "; ".join(f"{verdict.text}: {'met' if verdict.met else '**missed**'}" for verdict in own)


def _origins(results: Sequence[Result]) -> list[str]:
    """A line for each commit and torch behind a table. Where there are several, each names its cases."""
    groups: dict[object, list[Result]] = {}
    for result in results:
        groups.setdefault((result.commit, result.versions.get("torch")), []).append(result)
    lines = []
    for index, group in enumerate(sorted(groups.values(), key=len)):
        versions = ", ".join(f"{k} {v}" for k, v in {k: v for r in group for k, v in r.versions.items()}.items())
        cases = ", ".join(f"`{r.case}`" for r in group) if index + 1 < len(groups) else "The others" * (index > 0)
        origin = f"{group[0].commit or 'unknown'}{f', with {versions}' * bool(versions)}."
        lines.append(f"{cases}: commit {origin}" if cases else f"Commit {origin}")
    return lines


def _problems(result: Result) -> list[str]:
    lines = [f"{work(result)}: {entry.name} failed: {entry.error}" for entry in result.entries if entry.error]
    return lines or [f"{work(result)} failed: {result.error}"] * bool(result.error)
