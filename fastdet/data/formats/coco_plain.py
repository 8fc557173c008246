"""Large COCO files whose values are all plain. Only the fields in use are decoded, so polygons cost next to nothing."""

import struct
from typing import Any

import msgspec
import numpy as np

from fastdet.data.parsing import MAX_MAGNITUDE


class _Attributes(msgspec.Struct, gc=False):
    rotation: Any = 0


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    area: float = 0
    iscrowd: int | bool = 0
    difficult: int | bool = 0
    attributes: _Attributes | None = None


class _File(msgspec.Struct):
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]]
    annotations: list[_Annotation]


def decode(content: bytes) -> dict[str, Any] | None:
    """The file's three lists, or None if it needs the reader that takes any spelling and explains mistakes."""
    try:
        file = msgspec.json.decode(content, type=_File)
    except (ValueError, RecursionError):
        return None
    turned = any(entry.attributes and entry.attributes.rotation for entry in file.annotations)
    return None if turned else msgspec.structs.asdict(file)


def table(entries: list[_Annotation], images: list[Any], categories: list[Any]) -> np.ndarray | None:
    """The annotations as `Collector.from_table` takes them, or None if an id or a number needs that reader."""
    positions, labels = ({entry["id"]: i for i, entry in enumerate(listed)} for listed in (images, categories))
    packed, pack = bytearray(), struct.Struct("9d").pack  # one pass over the entries, and no list of floats
    try:
        for entry in entries:
            image, label, (x, y, width, height) = positions[entry.image_id], labels[entry.category_id], entry.bbox
            packed += pack(image, label, x, y, x + width, y + height, entry.difficult, entry.iscrowd, entry.area)
    except (KeyError, struct.error):
        return None
    rows = np.frombuffer(packed).reshape(-1, 9)
    if not -MAX_MAGNITUDE < rows.min(initial=0) <= rows.max(initial=0) < MAX_MAGNITUDE:
        return None
    return rows
