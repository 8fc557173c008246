"""A run's folder: its record, its list of images, its checkpoints and its validation scores."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from fastdet.errors import FastdetError
from fastdet.files import write_json

RUN_FORMAT = 3  # the version of run.json. It rises whenever an older release could not resume a new run

# A killed run's loader workers share its lock, and take up to five seconds to notice.
_LOCK_SECONDS = 8.0


@dataclass
class _Record:
    model: str
    recipe: str
    class_names: list[str]
    data: dict[str, Any]
    origin: dict[str, Any]
    format: int = 1  # fastdet 0.1.0 wrote no number


@dataclass
class _Images:
    train: list[tuple[str, str]]
    validation: list[tuple[str, str]]
    inherited: list[str]


@dataclass
class _Score:
    step: int
    ap50: float
    ap: float


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.scores = self.path / "validation.json"
        self.images = self.path / "images.json"
        self.saved = self.path / ".saved"  # outlives a lost checkpoint
        self.best = self.path / "best.safetensors"
        self.last = self.path / "last.safetensors"

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self.record, self.scores, self.best, self.last))

    def require_unused(self) -> None:
        if self.holds_a_run():
            raise FastdetError(f"{self.path} already holds a run: continue it with --resume, or choose another --out")

    def checkpoint(self) -> Path:
        """The checkpoint that the folder stands for: the best, or the last when nothing was validated.

        A paper's run stands for its last, as the papers validate on their test split, which must choose nothing.
        """
        paper = False
        with suppress(FastdetError, OSError):
            paper = str(self.read_record().get("recipe")).startswith("paper")
        for file in [self.last] if paper else [self.best, self.last]:
            if file.exists():
                return file
        if paper:
            raise FastdetError(
                f"{self.path} holds a run of the paper recipe, but not the {self.last.name} it stands for"
            )
        raise FastdetError(f"{self.path} is a folder with neither {self.best.name} nor {self.last.name} in it")

    def require_last(self) -> None:
        """Raises if the run has had a checkpoint to resume from, and it is gone."""
        if not self.last.exists() and any(file.exists() for file in (self.saved, self.best, self.scores)):
            raise FastdetError(
                f"{self.last} is gone, so the run cannot resume. Put it back, or start a new run in another --out"
                + (f" with --weights {self.best}" if self.best.exists() else "")
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second run out. The system drops the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=_LOCK_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise FastdetError(f"another run is still training in {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def read_record(self) -> dict[str, Any]:
        return _read_json(self.record, _Record)

    def read_images(self) -> dict[str, Any] | None:
        """None for a run that fastdet 0.1.0 began."""
        return _read_json(self.images, _Images) if self.images.exists() else None

    def read_scores(self) -> list[dict[str, float]]:
        return _read_json(self.scores, list[_Score]) if self.scores.exists() else []

    def add_score(self, score: dict[str, float]) -> None:
        write_json(self.scores, [*self.read_scores(), score])


def _read_json(path: Path, kind: Any) -> Any:
    """The file's content, which has at least the fields of `kind`."""
    try:
        content = json.loads(path.read_bytes())  # unlike msgspec, this takes file names that are not UTF-8
        msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise FastdetError(f"{path} is not as fastdet wrote it: {error}") from None
    except (ValueError, RecursionError) as error:
        raise FastdetError(f"{path} is damaged: {error}") from None
    return content
