"""KITTI's object labels: a class, three numbers, the box's corners, then the object's pose in 3D."""

import re
from pathlib import Path

from fastdet.data.formats.base import IGNORED, Object
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.parsing import each_line, parse_name, parse_number

_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")

is_own = re.compile(rb"(?m)^[^\d\s.+-][^\s:]*([ \t]+[-+\d.,e]+){14,15}\s*$").search


def _object(line: str) -> Object:
    name, *values = line.split()
    if not 14 <= len(values) <= 15:
        raise ValueError(f"expected a class and 14 numbers, or 15 with a score; got {len(values)}")
    x1, y1, x2, y2 = map(parse_number, values[3:7])
    return Object((x1, y1, x2, y2), IGNORED if name.lower() == "dontcare" else parse_name(name))


def _parse(file: Path) -> Annotation:
    return Annotation(each_line(file, _object))


find = PerImageFormat("KITTI", ".txt", is_own, _parse, _CLASSES).find
