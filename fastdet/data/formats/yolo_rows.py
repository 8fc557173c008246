"""The rows of YOLO's label files: a box, which a score, a track's id or keypoints may follow, or a polygon."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fastdet.data.formats.base import Box, Object, enclosing_box
from fastdet.data.parsing import each_line, parse_number
from fastdet.errors import FastdetError

MAX_CLASSES = 100_000

_OVERHANG = 0.5  # boxes may overhang the image a little; values further out than this are pixels


def class_number(text: str) -> int:
    number = parse_number(text)
    if not (number.is_integer() and 0 <= number < MAX_CLASSES):
        raise ValueError(f"the class {text!r} is not a whole number from 0 to {MAX_CLASSES - 1:,}")
    return int(number)


def read_objects(
    files: Sequence[tuple[Path, tuple[int, int]]], names: Sequence[str] | None, stated: str | None
) -> list[list[Object]]:
    """Each file's objects, in an image of its `(height, width)`. `stated` is a configuration's word on long rows."""
    rows = [each_line(file, partial(_row, names)) for file, _ in files]
    long = [(file, values) for (file, _), own in zip(files, rows, strict=True) for _, values in own if len(values) > 5]
    boxes_first = stated == "keypoints" or (stated != "polygons" and _begin_with_boxes(long, stated is not None))
    objects = []
    for (file, (height, width)), own in zip(files, rows, strict=True):
        try:
            boxes = [(_box(values[:4] if boxes_first else values), label) for label, values in own]
        except ValueError:  # reads the file again to name the line
            each_line(file, lambda line: _box(_row(names, line)[1][: 4 if boxes_first else None]))
            raise
        objects.append(
            [Object((b[0] * width, b[1] * height, b[2] * width, b[3] * height), label) for b, label in boxes]
        )
    return objects


def _row(names: Sequence[str] | None, line: str) -> tuple[int, list[float]]:
    first, *rest = line.split()
    values, label = [parse_number(value) for value in rest], class_number(first)
    if names and label >= len(names):
        raise ValueError(f"class {label} is past the {len(names)} class names, which count from 0")
    return label, values[:4] if len(values) == 5 else values


def _box(values: list[float]) -> Box:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected a class, then x y width height or a polygon; got {len(values) + 1} values")
    if outside := [value for value in values if not -_OVERHANG <= value <= 1 + _OVERHANG]:
        raise ValueError(f"{outside[0]:g} looks like pixels; YOLO coordinates are fractions of the image, 0 to 1")
    x, y, width, height = values[:4]
    box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    corners = box if len(values) == 4 else enclosing_box(zip(values[0::2], values[1::2], strict=True))
    x1, y1, x2, y2 = (min(max(value, 0), 1) for value in corners)
    return x1, y1, x2, y2


def _begin_with_boxes(rows: list[tuple[Path, list[float]]], configured: bool) -> bool:
    """Whether a split's long rows are boxes and more, not polygons. Raises if they could as well be either."""
    if len({len(values) for _, values in rows}) != 1:
        return False
    table = np.array([values for _, values in rows])
    extra = table[:, 4:]
    visibilities = extra.shape[1] % 3 == 0 and np.isin(extra[:, 2::3], (0, 1, 2)).all()
    ids = extra.shape[1] == 2 and (extra % 1 == 0).all(0).any()
    if extra.shape[1] % 2 or (abs(table - 0.5) > 0.5 + _OVERHANG).any():
        return bool(visibilities or ids)
    points = extra.reshape(len(table), -1, 2)
    inside = (abs(points - table[:, None, :2]) <= 0.55 * table[:, None, 2:4]).all(2) | (points == 0).all(2)
    turned = table.shape[1] == 8 and np.allclose(table[:, :2] + extra[:, :2], table[:, 2:4] + extra[:, 2:], atol=0.01)
    if visibilities or ids or (inside.all() and not turned and not configured):
        raise FastdetError(
            f"{rows[0][0]}: rows of {table.shape[1] + 1} values could be polygons, or boxes followed by keypoints or"
            " ids. Say which in data.yaml: `task: segment` for polygons, or `kpt_shape: [points, 2 or 3]` for boxes"
        )
    return False
