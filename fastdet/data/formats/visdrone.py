"""VisDrone-DET's annotations: x, y, width, height, whether it counts, class, truncation and occlusion."""

import re
from pathlib import Path

from fastdet.data.formats.base import IGNORED, Object
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.parsing import each_line, parse_number, parse_xywh

_CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")

is_own = re.compile(rb"(?m)^ *([-+\d.e]+ *, *){7}[-+\d.e]+[, ]*$").search


def _object(line: str) -> Object:
    values = [parse_number(value) for value in line.rstrip(",").split(",")]
    if len(values) != 8 or values[5] not in range(len(_CLASSES) + 2):
        raise ValueError("expected 8 numbers with commas between, the sixth a class from 0 to 11")
    counted = values[4] != 0 and 1 <= values[5] <= len(_CLASSES)  # 0 is an ignored region, and 11 "others"
    return Object(parse_xywh(values[:4]), _CLASSES[int(values[5]) - 1] if counted else IGNORED)


def _parse(file: Path) -> Annotation:
    clip = re.fullmatch(r"(\d{7})_\d+_d_\d+", file.stem)
    return Annotation(each_line(file, _object), clip=clip[1] if clip else "")


find = PerImageFormat("VisDrone", ".txt", is_own, _parse, _CLASSES, first_id=1).find
