"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content` or is as it was, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, f"{json.dumps(value, indent=2)}\n".encode())


class JsonList:
    """A new file that is a whole JSON list after every `extend`, and so whenever the process ends."""

    def __init__(self, path: Path) -> None:
        self._file, self._end = path.open("xb", buffering=0), 1
        self._file.write(b"[]")

    def __enter__(self) -> "JsonList":
        return self

    def __exit__(self, *error: object) -> None:
        with self._file:  # takes back rows that a full disk or Ctrl-C cut short
            os.pwrite(self._file.fileno(), b"]", self._end)
            self._file.truncate(self._end + 1)

    def extend(self, rows: Sequence[Any]) -> None:
        if rows:
            content, done = f"{', ' if self._end > 1 else ''}{json.dumps(rows)[1:]}".encode(), 0
            while done < len(content):
                done += os.pwrite(self._file.fileno(), content[done:], self._end + done)
            self._end += done - 1
