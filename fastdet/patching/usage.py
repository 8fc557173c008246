"""Counts what became of each routed call, and under `fastdet run --report` shares the counts between processes."""

import contextlib
import json
import os
import threading
import uuid
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

FOLDER_VARIABLE = "FASTDET_PATCH_REPORT"
_SPARE = 120  # bytes that a row's line has for its numbers to grow

Kind = Literal["routed", "refused", "note", "fastdet", "original", "compiled", "compared", "differed"]


@dataclass
class Row:
    """One kind of event for a route (a patched function), and its count.

    Attributes:
        name: The route's name.
        kind: `"fastdet"` or `"original"` for calls that ran there, and `"compiled"` for those that `torch.compile`
            traced. Verification adds `"compared"` and `"differed"`. `"routed"`, `"refused"` and `"note"` describe the
            route itself.
        detail: The reason, where there is one.
        calls: How often it happened.
        fastdet_seconds: The time that fastdet took for all compared calls.
        original_seconds: The time that the original took for them.
        difference: The largest absolute difference between their results.
    """

    name: str
    kind: Kind
    detail: str = ""
    calls: int = 0
    fastdet_seconds: float = 0.0
    original_seconds: float = 0.0
    difference: float = 0.0

    def add(self, other: "Row") -> None:
        """Adds the counts of `other`, a row for the same thing."""
        self.calls += other.calls
        self.fastdet_seconds += other.fastdet_seconds
        self.original_seconds += other.original_seconds
        self.difference = max(self.difference, other.difference)


class Ledger:
    """One library's rows in one process.

    Workers are often killed or leave through `os._exit`, so a row is written to the process's file whenever it changes.
    Each row has a line of fixed length there.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._pid, self._lock, self._size = os.getpid(), threading.Lock(), 0
        self._rows: dict[tuple[str, str, str], Row] = {}
        self._lines: dict[tuple[str, str, str], tuple[int, int]] = {}
        folder = os.environ.get(FOLDER_VARIABLE)
        self._file = folder and os.path.join(folder, f"{self._pid}.{uuid.uuid4().hex}.rows")

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def add(self, row: Row) -> bool:
        """Adds `row` to the one for the same thing, and says whether it is the first."""
        if self._pid != os.getpid():  # a forked process counts its own calls
            self._start()
        key = row.name, row.kind, row.detail
        with self._lock:
            if (total := self._rows.setdefault(key, row)) is not row:
                total.add(row)
            if self._file:
                self._write(self._file, key, json.dumps(astuple(total)))
        return total is row

    def _write(self, file: str, key: tuple[str, str, str], line: str) -> None:
        if key not in self._lines:
            self._lines[key] = self._size, len(line) + _SPARE
            self._size += len(line) + _SPARE + 1
        offset, length = self._lines[key]
        with contextlib.suppress(FileNotFoundError):  # this process has outlived the program, and so the report
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, f"{line:{length}}\n".encode(), offset)
            finally:
                os.close(descriptor)


def read_rows(folder: Path) -> Iterator[tuple[str, Row]]:
    """Every row that the processes have written to `folder`, with its process's id."""
    for file in sorted(folder.glob("*.rows")):
        for line in file.read_text(encoding="ascii").splitlines():
            yield file.name.partition(".")[0], Row(*json.loads(line))
