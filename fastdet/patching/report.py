"""The text of `fastdet run --report` and of `Patch.report`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastdet.patching.usage import Row, read_rows


def describe(rows: Iterable[Row]) -> str:
    """A paragraph for each route that was called or has something to say, and then the routes that never ran."""
    routes: dict[str, dict[tuple[str, str], Row]] = defaultdict(dict)
    for row in rows:
        routes[row.name].setdefault((row.kind, row.detail), Row(row.name, row.kind, row.detail)).add(row)
    idle = sorted(name for name, own in routes.items() if own.keys() == {("routed", "")})
    lines = [line for name in sorted(routes.keys() - idle) for line in _paragraph(name, list(routes[name].values()))]
    if idle:
        lines += ["Routed, but never called:", *(f"  {name}" for name in idle)]
    return "\n".join(lines) or "Nothing was patched, because the program imported none of the libraries' routed code."


def describe_folder(folder: Path) -> str:
    """The report of a whole program, from what its processes left in `folder`."""
    entries = list(read_rows(folder))
    problems = sorted({file.read_text(encoding="utf-8") for file in folder.glob("*.unpatched")})
    if processes := len({process for process, _ in entries}):
        title = f"fastdet's report on {_count(processes, 'process', 'processes')}:"
        return "\n".join([title, describe(row for _, row in entries), *problems])
    if any(folder.glob("*.started")):
        return "\n".join([f"fastdet: {describe([])}", *problems])
    absent = "The program started no Python, or only with -E, -I or -S, or without the PYTHONPATH that it was given."
    return "\n".join(["fastdet: Nothing was patched.", *(problems or [absent])])


def _paragraph(name: str, rows: list[Row]) -> Iterator[str]:
    def calls(*kinds: str) -> int:
        return sum(row.calls for row in rows if row.kind in kinds)

    if calls("fastdet", "compared", "original"):
        ours = _count(calls("fastdet", "compared"), "call", "calls")
        yield f"{name}: {ours} on fastdet, {calls('original'):,} on the original"
    else:
        yield f"{name}:"
    for row in sorted(rows, key=lambda row: (row.kind, -row.calls, row.detail)):
        if row.kind != "routed" and (row.kind, row.detail) != ("fastdet", ""):
            yield f"  {_sentence(row)}"


def _sentence(row: Row) -> str:
    calls = _count(row.calls, "call", "calls")
    if row.kind == "compared":
        ours, theirs = (1000 * seconds / row.calls for seconds in (row.fastdet_seconds, row.original_seconds))
        times = f"{ours:,.3f} ms a call on fastdet, {theirs:,.3f} ms on the original"
        return f"{calls} compared: largest difference {row.difference:.3g}; {times}"
    side = f"to the original: {row.detail}" if row.detail else "to fastdet's ops"
    return {
        "refused": f"not routed: {row.detail}",
        "note": row.detail,
        "fastdet": f"{calls} not compared: {row.detail}",
        "original": f"{calls} went {side}",
        "compiled": f"torch.compile traced {calls} {side}",
        "differed": f"{calls} DIFFERED: {row.detail}",
    }[row.kind]


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"
