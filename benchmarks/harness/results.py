"""The result type of all suites, and its files: JSON Lines, with a file per device and a line per case."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastdet.errors import FastdetError

OURS = "fastdet"
# Yardsticks, which do less than fastdet does and so are no peers.
COPY, FLOOR, DECODING = YARDSTICKS = "copy", "floor", "JPEG decoding"


@dataclass
class Entry:
    """What one contender measured, or why it was not measured. docs/benchmarks.md defines the figures."""

    library: str
    variant: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.library} {self.variant}".strip()


@dataclass
class Verdict:
    """A target of one of fastdet's variants, with what that reached."""

    variant: str
    text: str
    met: bool


@dataclass
class Result:
    """One case on one device. What is not known is None."""

    suite: str
    case: str
    title: str
    device: str
    device_type: str  # cpu, cuda or simulator
    dtype: str | None
    versions: dict[str, str]
    commit: str | None
    date: str | None
    scale: float = 1
    size: str = ""
    entries: list[Entry] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # fastdet failed, or two outputs differed

    @property
    def key(self) -> tuple[object, ...]:
        return self.suite, self.case, self.dtype, self.scale

    @property
    def ours(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.library == OURS and entry.figures]

    def peers(self, measure: str = "median_ms") -> list[Entry]:
        """Each peer in its best variant by `measure`, the best peer first."""
        best: dict[str, Entry] = {}
        for entry in sorted((e for e in self.entries if measure in e.figures), key=lambda e: e.figures[measure]):
            best.setdefault(entry.library, entry)
        return [entry for library, entry in best.items() if library not in (OURS, *YARDSTICKS)]

    def speedup(self, ours: Entry, measure: str = "median_ms") -> float | None:
        """Over the fastest peer."""
        peers = self.peers(measure)
        return peers[0].figures[measure] / ours.figures[measure] if peers and ours.figures.get(measure) else None


def load(path: Path) -> list[Result]:
    try:
        records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for record in records:
            record["entries"] = [Entry(**entry) for entry in record["entries"]]
            record["verdicts"] = [Verdict(**verdict) for verdict in record["verdicts"]]
        return [Result(**record) for record in records]
    except (ValueError, KeyError, TypeError) as error:
        raise FastdetError(f"{path} is not a file of benchmark results: {error}") from None


def save(results: Iterable[Result], folder: Path) -> None:
    """Adds each result to its device's file, in place of an earlier one of the same case."""
    folder.mkdir(parents=True, exist_ok=True)
    for result in results:
        path = folder / f"{slug(result.device)}.jsonl"
        merged = {each.key: each for each in [*(load(path) if path.exists() else []), result]}
        partial = path.with_suffix(".part")  # so that a run that is killed leaves a whole file
        partial.write_text("".join(json.dumps(asdict(r), ensure_ascii=False) + "\n" for r in merged.values()), "utf-8")
        partial.replace(path)


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))
