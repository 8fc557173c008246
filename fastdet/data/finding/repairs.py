"""Looks up the files that annotations name, and finds their folder when the written one does not exist."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastdet.data.finding.steps import FOREIGN, REPAIR_DEPTH, Steps, above, shared_end, shared_start
from fastdet.data.folders import Folders, image_stem, is_generic, parts, split_kind, split_word
from fastdet.files import fold

Wanted = Mapping[Steps, Mapping[str, list[int]]]  # by folder and folded stem, the positions of the names sought


def by_folder(names: Sequence[str]) -> Wanted:
    by_text: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, name in enumerate(names):
        folder, slash, last = name.strip().replace("\\", "/").rpartition("/")
        by_text[folder + slash][fold(image_stem(last))].append(position)
    wanted: dict[Steps, dict[str, list[int]]] = defaultdict(dict)
    for text, stems in by_text.items():
        known = wanted[(*["/"] * text.startswith("/"), *parts(text))]
        known |= {stem: known.get(stem, []) + positions for stem, positions in stems.items()} if known else stems
    return wanted


def look_up(disk: Folders, home: Path, wanted: Wanted) -> dict[int, Path]:
    """For each name that exists when started from `home`, the folder that it is in."""
    held = {}
    for steps, stems in wanted.items():
        if folder := Path(*steps) if steps[:1] == ("/",) else disk.child(home, *steps):
            for stem in stems.keys() & disk.listing(folder).stems.keys():
                for position in stems[stem]:
                    held[position] = folder
    return held


def best_repairs(
    disk: Folders,
    wanted: Wanted,
    names: Sequence[str],
    near: Path,
    scope: Path,
    hints: Sequence[str],
    *,
    scope_is_given: bool,
) -> tuple[list[dict[int, Path]], int]:
    """The best ways to find most of the names below `scope` by replacing the leading folders that they share.

    Also returns how many of those folders' names the best ways keep. With `scope_is_given`, the user named `scope` as
    the folder of images, so any of the leading folders may be replaced.
    """
    prefix = shared_start(wanted)
    loose = scope_is_given or all(FOREIGN.match(name.replace("\\", "/")) for name in names)
    split = split_kind(split_word(*prefix[-2:]) or split_word(*hints) or "")
    attempts: list[Wanted] = [{steps[len(prefix) :]: stems for steps, stems in wanted.items()}]
    together = {stem: positions for stems in wanted.values() for stem, positions in stems.items()}
    if loose and len(wanted) > 1 and len(together) == len(names):
        attempts.append({(): together})
    folders = {}
    for folder in disk.walk(scope, REPAIR_DEPTH):
        own = split_kind(split_word(*folder.relative_to(scope).parts) or "")
        is_output = folder != scope and disk.listing(folder).only_outputs
        if not is_output and not (own and split and own not in split and split not in own):
            folders[folder] = (shared_end(folder, prefix), own is not None and split is not None)
    for tails in attempts:
        heads = {fold(steps[0]) if steps else "" for steps in tails}
        likely = (f for f in folders if {"", ".."} & heads or heads & disk.listing(f).folded.keys())
        fits = {
            f: held for f in likely if (loose or _may_replace(f, prefix, near)) and (held := look_up(disk, f, tails))
        }
        joined = {position: folder for held in fits.values() for position, folder in held.items()}
        if len({folder.parent for folder in fits}) == 1 and len(joined) == sum(map(len, fits.values())):
            fits = {min(fits, key=folders.__getitem__): joined}  # one folder in parts, as DIOR's archives unpack
        if fits := {folder: held for folder, held in fits.items() if 2 * len(held) > len(names)}:
            best = max(map(folders.__getitem__, fits))
            return [held for folder, held in fits.items() if folders[folder] == best], best[0]
    return [], 0


def _may_replace(folder: Path, prefix: Steps, near: Path) -> bool:
    """A relative path may lose or gain leading folders, but `camB` and `night/images` never become anything else."""
    kept = shared_end(folder, prefix)
    if kept == len(prefix) or all(map(is_generic, prefix)):
        return True
    return (kept > 0 or is_generic(prefix[-1])) and near.is_relative_to(above(folder, kept))
