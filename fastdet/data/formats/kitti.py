"""KITTI's object labels: a class, three numbers, the box's corners, then the object's pose in 3D."""

import re
from pathlib import Path

from fastdet.data.formats.base import IGNORED, Object
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.parsing import each_line, parse_name, parse_number

_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")

_NUMBER = r"[-+]?[\d.][-+\d.,eE]*"

is_own = re.compile(rf"(?m)^[^\d\s.+-][^\n:]{{0,99}}?([ \t]{{1,99}}{_NUMBER}){{14,15}}\s*$".encode()).search


def _object(line: str) -> Object:
    """A class may be several words, so the columns count from the row's end, where there may be a score."""
    words = line.split()
    count = next(i for i, word in enumerate([*words[:0:-1], ""]) if not re.fullmatch(_NUMBER, word))
    if not 14 <= count <= 15:
        raise ValueError(f"expected a class and 14 numbers, or 15 with a score; got {count}")
    name, values = words[:-count], [parse_number(word) for word in words[-count:]]
    if len(name) > 2 and all(re.fullmatch(_NUMBER, word) for word in name[:2]):
        raise ValueError("begins with a frame and a track, as KITTI's tracking labels do, which are not read")
    if count == 15 and _is_possible(values) == _is_possible(values[1:]):
        raise ValueError(f"cannot tell whether {words[-15]} ends the class's name or {words[-1]} is a score")
    if count == 15 and _is_possible(values[1:]):
        name, values = words[:-14], values[1:]
    if len(name) > 1 and not _is_possible(values):
        raise ValueError(f"{' '.join(name)!r} is followed by no truncation, occlusion, angle and box")
    x1, y1, x2, y2 = values[3:7]
    return Object((x1, y1, x2, y2), IGNORED if "".join(name).lower() == "dontcare" else parse_name(" ".join(name)))


def _is_possible(values: list[float]) -> bool:
    """Whether the columns are within the devkit's bounds. It writes -1, and -10 for an angle, where it has no value."""
    truncated, occluded, alpha, x1, y1, x2, y2 = values[:7]
    return (
        -1 <= truncated <= 2 and occluded in range(-1, 4) and (abs(alpha) < 7 or alpha == -10) and x1 <= x2 and y1 <= y2
    )


def _parse(file: Path) -> Annotation:
    return Annotation(each_line(file, _object))


find = PerImageFormat("KITTI", ".txt", is_own, _parse, _CLASSES).find
