"""LabelMe's JSON, one file for each image."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastdet.data.formats.base import IGNORED, Object, enclosing_box
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.parsing import each, parse_name, parse_number, parse_size, read_json, reading

_NO_AREA = ("point", "points", "line", "linestrip")

is_own = re.compile(rb'"shapes"\s*:\s*\[').search


def _parse(file: Path) -> Annotation:
    content = read_json(file)
    with reading(file):
        shapes = content["shapes"]
        objects: dict[Any, list[Any]] = defaultdict(list)
        outlines = each(f"{file}, shape", shapes, _outline)
        for position, (shape, (name, points)) in enumerate(zip(shapes, outlines, strict=True)):
            if points and name != "_background_":  # shapes of one class and group are parts of one object
                objects[name, f"#{position}" if shape.get("group_id") is None else shape["group_id"]] += points
        return Annotation(
            [
                Object(enclosing_box(points), IGNORED if name == "__ignore__" else name)
                for (name, _), points in objects.items()
            ],
            parse_size(content.get("imageHeight"), content.get("imageWidth")),
            path=(content.get("imagePath") or "").strip(),
            boxless=sum(not points for _, points in outlines),
        )


def _outline(shape: Any) -> tuple[str, list[tuple[float, float]]]:
    points = [(parse_number(x), parse_number(y)) for x, y in shape["points"]]
    if shape.get("shape_type") == "circle":
        (x, y), rim = points
        radius = math.dist((x, y), rim)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    return parse_name(shape["label"]), [] if shape.get("shape_type") in _NO_AREA else points


find = PerImageFormat("LabelMe", ".json", is_own, _parse).find
