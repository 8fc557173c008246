"""The file of detections, which grows as they are found."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from fastdet.errors import FastdetError
from fastdet.files import naming


def encoded(value: Any) -> msgspec.Raw:
    """`value` as ASCII JSON, for a `JsonList`'s rows. Unlike msgspec, this takes file names that are not UTF-8."""
    return msgspec.Raw(json.dumps(value))


class JsonList:
    """A new file that is a whole JSON list after every `extend`, and so whenever the process ends."""

    def __init__(self, path: Path) -> None:
        self._path, self._file, self._end, self.failed = path, path.open("xb", buffering=0), 0, False
        try:
            self._append(b"[]")
        except FastdetError:
            self._file.close()
            path.unlink()
            raise

    def __enter__(self) -> "JsonList":
        return self

    def __exit__(self, *error: object) -> None:
        with naming(self._path), self._file:  # takes back rows that a full disk or Ctrl-C cut short
            os.pwrite(self._file.fileno(), b"]", self._end)
            self._file.truncate(self._end + 1)

    def extend(self, rows: Sequence[Any]) -> None:
        if rows:
            self._append(b"," * (self._end > 1) + msgspec.json.encode(rows)[1:])

    def _append(self, content: bytes) -> None:
        """Writes over the closing bracket. `content` ends with another."""
        done = 0
        try:
            while done < len(content):
                done += os.pwrite(self._file.fileno(), content[done:], self._end + done)
        except OSError as error:
            self.failed = True
            kept = ". It holds the detections up to that point" * (self._end > 1)
            raise FastdetError(f"cannot write {self._path}: {error.strerror}{kept}") from error
        self._end += done - 1
