"""Keeps a repair from giving one split the images of another."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastdet.data.finding.steps import Steps
from fastdet.data.folders import image_stem, parts
from fastdet.errors import FastdetError
from fastdet.files import fold


class Claim(NamedTuple):
    """The files that one split uses, and the names that its annotations give them.

    `kept` counts the folder names that a repair left as they were written. It is infinite if nothing was repaired.
    """

    near: Path
    names: Sequence[str]
    paths: Sequence[Path]
    kept: float = float("inf")

    def written(self) -> dict[Path, Steps]:
        pairs = zip(self.paths, self.names, strict=True)
        return {path: (fold(str(self.near)), *parts(fold(image_stem(name)))) for path, name in pairs}


def require_no_conflict(repaired: Sequence[Claim], claims: Sequence[Claim]) -> None:
    """Raises if a `repaired` claim has an image that another of `claims`, at least as exact, names differently."""
    for claim in repaired:
        own = claim.written()
        for other in (other for other in claims if other is not claim and other.kept >= claim.kept):
            for path, name in other.written().items():
                if own.get(path, name) != name and path.exists():
                    ours, theirs = (each.names[each.paths.index(path)] for each in (claim, other))
                    raise FastdetError(
                        f"{claim.near}: {ours!r} does not exist, and {path} is another split's {theirs!r};"
                        " correct the paths, or give the images' folder with --image-folder"
                    )
