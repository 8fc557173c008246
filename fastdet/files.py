"""Files' names, and writing a file so that a crash or a full disk leaves the previous one whole."""

import json
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def fold(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Gives the system's errors a file name. A failed write to an open file has none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content` or is as it was, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, f"{json.dumps(value, indent=2)}\n".encode())
