"""VisDrone-DET's annotations: x, y, width, height, whether it counts, class, truncation and occlusion."""

import re
from pathlib import Path

import numpy as np

from fastdet.data.formats.base import EXCLUDED, IGNORED, Object
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.parsing import each_line, parse_number, parse_xywh

_CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")

is_own = re.compile(rb"(?m)^ *([-+\d.e]+ *, *){7}[-+\d.e]+[, ]*$").search


def _object(line: str) -> Object:
    values = [parse_number(value) for value in line.rstrip(",").split(",")]
    if len(values) != 8 or values[5] not in range(len(_CLASSES) + 2):
        raise ValueError("expected 8 numbers with commas between, the sixth a class from 0 to 11")
    labels: list[int | str] = [EXCLUDED, *_CLASSES, IGNORED]  # 0 is an ignored region, and 11 "others"
    return Object(parse_xywh(values[:4]), labels[int(values[5])] if values[4] or not values[5] else IGNORED)


def _parse(file: Path) -> Annotation:
    clip, rows = re.fullmatch(r"(\d{7})_\d+_d_\d+", file.stem), each_line(file, _object)
    boxes = np.array([row.box for row in rows]).reshape(-1, 4)
    inside = half_inside(boxes, boxes[np.array([row.label == EXCLUDED for row in rows], bool)])
    kept = [row for row, gone in zip(rows, inside, strict=True) if not (gone and row.label in _CLASSES)]
    left_out = "boxes left out: half or more lies in ignored regions", len(rows) - len(kept)
    return Annotation(kept, left_out=left_out, clip=clip[1] if clip else "")


def half_inside(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """The boxes that the toolkit drops, as half or more lies in the regions together. It counts pixels from 1."""
    boxes, regions = (np.floor(np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]) + 0.5).clip(1) for b in (boxes, regions))
    starts, ends = regions[:, :2] - 1, regions[:, :2] + regions[:, 2:]
    spans, covers = [], []
    for axis in (0, 1):  # the regions' edges cut the image into cells
        edges = np.unique([starts[:, axis], ends[:, axis]])
        spans.append(np.diff(edges.clip(boxes[:, axis, None], boxes[:, axis, None] + boxes[:, axis + 2, None])))
        covers.append((starts[:, axis, None] <= edges[:-1]) & (edges[:-1] < ends[:, axis, None]))
    return 2 * (spans[0] @ (covers[0].T @ covers[1]) * spans[1]).sum(1) >= boxes[:, 2:].prod(1)


find = PerImageFormat("VisDrone", ".txt", is_own, _parse, _CLASSES, first_id=1).find
