"""Choosing, renaming and matching classes by name."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from fastdet.data.dataset import LEFT_OUT, Dataset
from fastdet.errors import FastdetError

RTTS_CLASSES = ("person", "car", "bus", "bicycle", "motorbike")

# What VOC, COCO, BDD100k and Cityscapes call the same things.
_SYNONYMS = {
    "airplane": "aeroplane",
    "bike": "bicycle",
    "couch": "sofa",
    "motor": "motorbike",
    "motorcycle": "motorbike",
    "pedestrian": "person",
    "tv": "tvmonitor",
}


def select_classes(dataset: Dataset, classes: Sequence[str] | None, rename: Mapping[str, str]) -> Dataset:
    """Renames classes, merging those that get one name, then keeps `classes` in that order.

    `classes=["rtts"]` stands for RTTS's five classes, to which it maps their synonyms, and riders to persons.
    """
    if rename:
        renamed = list(dataset.class_names)
        for label, new in zip(_require_labels(list(rename), dataset), rename.values(), strict=True):
            renamed[label] = new
        merged = list(dict.fromkeys(renamed))
        dataset = dataset.relabel(merged, {old: merged.index(name) for old, name in enumerate(renamed)})
    if not classes:
        return dataset
    if list(classes) == ["rtts"] and "rtts" not in dataset.class_names:
        names = ["person" if _loose(name) == "rider" else name for name in dataset.class_names]
        return dataset.relabel(RTTS_CLASSES, _found(_find(names, RTTS_CLASSES, synonyms=True), names, RTTS_CLASSES))
    labels = _require_labels(classes, dataset)
    if len(set(labels)) < len(labels):
        raise FastdetError(f"a class is selected twice in: {listing(classes)}")
    return dataset.relabel([dataset.class_names[old] for old in labels], {old: new for new, old in enumerate(labels)})


def select_rtts_renamed(dataset: Dataset, rename: Mapping[str, str]) -> Dataset:
    """RTTS's five classes, renamed. Another of the set's classes, such as `truck`, is kept only if it is renamed."""
    among_five = dict(zip(rename, _find(list(rename), RTTS_CLASSES, synonyms=True), strict=True))
    five = {name: name for name in RTTS_CLASSES}
    five |= {RTTS_CLASSES[label]: rename[old] for old, label in among_five.items() if label != LEFT_OUT}
    chosen = select_classes(dataset, ["rtts"], {}).categories
    targets = {old: five[RTTS_CLASSES[each.label]] for old, each in enumerate(chosen) if each.label != LEFT_OUT}
    others = [old for old, label in among_five.items() if label == LEFT_OUT]
    targets |= {label: rename[old] for old, label in zip(others, _require_labels(others, dataset), strict=True)}
    names = list(dict.fromkeys([*five.values(), *targets.values()]))
    return dataset.relabel(names, {old: names.index(target) for old, target in targets.items()})


def align_classes(dataset: Dataset, class_names: Sequence[str]) -> Dataset:
    """The set numbered by another set's classes. Objects of any other class are left out."""
    if dataset.class_names == list(class_names):
        return dataset
    labels = _find(dataset.class_names, class_names, synonyms=True)
    return dataset.relabel(class_names, _found(labels, dataset.class_names, class_names))


def match_classes(names: Sequence[str], dataset: Dataset) -> list[int]:
    """For each of a model's class `names`, the matching label in `dataset`, or -1 if there is none.

    The exact name wins, then the name apart from case and separators, then a common synonym. A class that was renamed
    also matches its name in the annotation files. It is an error if no name is found.
    """
    labels = _find(names, dataset.class_names, synonyms=True)
    originals = _find(names, [category.name for category in dataset.categories], synonyms=True)
    labels = [
        dataset.categories[original].label if label == LEFT_OUT and original != LEFT_OUT else label
        for label, original in zip(labels, originals, strict=True)
    ]
    _found(labels, names, dataset.class_names)
    return labels


def listing(names: Sequence[object], limit: int = 20) -> str:
    """Names for a message."""
    return ", ".join(map(str, names[:limit])) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _common(name: str) -> str:
    return _SYNONYMS.get(_loose(name), _loose(name))


def _find(names: Sequence[str], among: Sequence[str], *, synonyms: bool) -> list[int]:
    """Each name's position in `among`, by the strictest spelling that finds it."""
    positions = [LEFT_OUT] * len(names)
    for key in (str, _loose, _common) if synonyms else (str, _loose):
        index = {key(name): position for position, name in reversed(list(enumerate(among)))}
        for i, name in enumerate(names):
            if positions[i] == LEFT_OUT:
                positions[i] = index.get(key(name), LEFT_OUT)
    # Two classes may share a name (two kinds of "crane"); equal lists still pair off in order.
    return list(range(len(names))) if list(names) == list(among) else positions


def _found(labels: list[int], names: Sequence[str], among: Sequence[str]) -> dict[int, int]:
    found = {old: new for old, new in enumerate(labels) if new != LEFT_OUT}
    if names and not found:
        raise FastdetError(
            f"no class name is shared between ({listing(names)}) and ({listing(among)}); "
            "rename the data set's classes with --rename OLD=NEW"
        )
    return found


def _require_labels(names: Sequence[str], dataset: Dataset) -> list[int]:
    labels = _find(names, dataset.class_names, synonyms=False)
    if LEFT_OUT in labels:
        missing = names[labels.index(LEFT_OUT)]
        raise FastdetError(f"the data set has no class {missing!r}; it has: {listing(dataset.class_names, 100)}")
    return labels
