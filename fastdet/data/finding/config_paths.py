"""Resolves the paths of the splits in a YOLO configuration, such as data.yaml, and repairs those that do not exist."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from fastdet.data.dataset import Note
from fastdet.data.finding.steps import FOREIGN, REPAIR_DEPTH, Steps, above, descend, shared_end, shared_start
from fastdet.data.folders import IMAGE_FOLDERS, Folders, is_generic, parts, split_kind
from fastdet.errors import FastdetError
from fastdet.files import fold


def resolve_entries(
    disk: Folders, root: Path, config: Path, start: str, entries: Sequence[str], fits: Callable[[Path], bool]
) -> tuple[dict[str, list[Path]], list[Note]]:
    """The work of `Finder.places`, for the data set whose folder is `root`."""
    base = _base(config, start, entries)
    found = {entry: [place] for entry in entries if (place := _as_written(base, entry))}
    written, settled = set(found), base if found else None
    for prefix, tails in _lost_groups(entries, written, None if base else start):
        options = _replacements(disk, root, prefix, tails, fits, settled)
        for entry in tails:
            found[entry] = list(dict.fromkeys(places[entry] for places in options.values() if entry in places))
        settled = settled or (next(iter(options)) if len(options) == 1 else None)
    repaired = [entry for entry in found if entry not in written and len(found[entry]) == 1]
    found |= {entry: [] for entry in repaired if any(_collide(entry, other, found) for other in found)}
    named = {entry: "/".join(filter(None, [start, entry])) for entry in repaired if found[entry]}
    return found, [Note(f"{name!r} does not exist: read as {found[e][0]}", config) for e, name in named.items()]


def _replacements(
    disk: Folders,
    root: Path,
    prefix: Steps,
    tails: Mapping[str, Steps],
    fits: Callable[[Path], bool],
    settled: Path | None,
) -> dict[Path, dict[str, Path]]:
    """The best folders to stand for `prefix`, each with the places that it gives the entries."""
    options = {}
    for folder in disk.walk(root, REPAIR_DEPTH):
        kept = shared_end(folder, prefix)
        renamed = folder != root and split_kind(folder.name) and not kept
        if renamed or (settled and not settled.is_relative_to(above(folder, kept))):
            continue
        if places := {
            entry: place for entry, tail in tails.items() if (place := _place(disk, root, folder, tail, fits))
        }:
            options[folder] = places
    best = max((shared_end(folder, prefix) for folder in options), default=0)
    return {folder: places for folder, places in options.items() if shared_end(folder, prefix) == best}


def _place(disk: Folders, root: Path, folder: Path, tail: Steps, fits: Callable[[Path], bool]) -> Path | None:
    places = (descend(disk, folder, steps) for steps in _spellings(tail))
    return next((place for place in places if place and place.is_relative_to(root) and fits(place)), None)


def _base(config: Path, start: str, entries: Sequence[str]) -> Path | None:
    """The folder that a configuration's `path` means: from its own folder or, as in Ultralytics, the working one."""
    if not parts(start):
        return config.parent
    options = [Path(os.path.normpath(folder / os.path.expanduser(start))) for folder in (config.parent, Path.cwd())]
    existing = list({option.resolve(): option for option in reversed(options) if option.is_dir()}.values())[::-1]
    used = [option for option in existing if any(_as_written(option, e) for e in entries if not os.path.isabs(e))]
    if len(used) > 1:
        raise FastdetError(f"{config}: path could be either {used[0]} or {used[1]}; make it absolute")
    return next(iter(used), options[0] if options[0].is_dir() else None)


def _as_written(base: Path | None, entry: str) -> Path | None:
    """Ultralytics' order: the entry itself, then without one leading `../`, which is how Roboflow writes them."""
    if base is None and not os.path.isabs(entry):
        return None
    options = (os.path.normpath(Path(base or "", text)) for text in (entry, entry.removeprefix("../")))
    return next((Path(option) for option in options if os.path.exists(option)), None)


def _lost_groups(
    entries: Sequence[str], found: set[str], start: str | None
) -> Iterator[tuple[Steps, dict[str, Steps]]]:
    """The entries that were not found, in groups of the folders that may be replaced and what each must keep."""
    relative = [entry for entry in entries if start is not None and not re.match(r"/|\w:", entry)]
    if relative:
        yield tuple(parts(start or "")), {entry: tuple(parts(entry)) for entry in relative}
    groups: dict[Steps, dict[str, Steps]] = defaultdict(dict)
    for entry in (entry for entry in entries if entry not in relative):
        steps = tuple(step for step in parts(entry) if step != "..")
        groups[steps[:1]][entry] = steps
    for group in groups.values():
        paths = list(set(group.values()))
        shared = min(len(shared_start(paths)), *(max(len(path) - 1, 0) for path in paths))
        if found & group.keys():
            shared = 0  # the folders that they share exist
        elif len(paths) == 1 and (len(groups) > 1 or not FOREIGN.match(next(iter(group)))):
            shared = max((i for i, step in enumerate(paths[0]) if step.lower() not in IMAGE_FOLDERS), default=0)
        if lost := {entry: steps[shared:] for entry, steps in group.items() if entry not in found}:
            yield paths[0][:shared], lost


def _spellings(tail: Steps) -> list[Steps]:
    """The steps as they are, without `..`, and with `images/val` for `val/images` or the reverse."""
    inside = tuple(step for step in tail if step != "..")
    swapped = [(*inside[:-2], *inside[:-3:-1])] if len(inside) > 1 and all(map(is_generic, inside[-2:])) else []
    return [tail, inside, *swapped]


def _collide(entry: str, other: str, found: Mapping[str, list[Path]]) -> bool:
    """Whether two entries that name separate places lead to the same images."""
    (place,), names = found[entry], [Path("/", *parts(fold(text))) for text in (entry, other)]
    nested = names[0].is_relative_to(names[1]) or names[1].is_relative_to(names[0])
    return not nested and any(place.is_relative_to(theirs) or theirs.is_relative_to(place) for theirs in found[other])
