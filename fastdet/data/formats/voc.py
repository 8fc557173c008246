"""PASCAL VOC XML: the devkit's layout with one or several years, RTTS, DIOR, and the exports of labelling tools."""

import re
from pathlib import Path
from typing import Any

from fastdet.data.formats.base import Object
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.parsing import each, parse_flag, parse_name, parse_number, parse_size, read_xml, reading


def is_own(ends: bytes) -> bool:
    """DIOR keeps rotated boxes, which are not VOC's, in a folder beside the upright ones."""
    return b"<bndbox" in ends or (re.search(rb"<annotation[\s>]", ends) is not None and b"<robndbox" not in ends)


def _parse(file: Path) -> Annotation:
    root = read_xml(file)
    with reading(file):
        if root.tag != "annotation" and root.find("object") is None:
            raise ValueError(f"not a PASCAL VOC annotation: its root is <{root.tag}>, not <annotation>")
        size = parse_size(root.findtext("size/height"), root.findtext("size/width"))
    # Direct children only: a person's <part>s have names and boxes too.
    objects = each(f"{file}, object", root.findall("object") + root.findall("objects/object"), _object)
    return Annotation(objects, size, root.findtext("filename", "").strip())


def _object(element: Any) -> Object:
    x1, y1, x2, y2 = (parse_number(_text(element, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    return Object((x1, y1, x2, y2), parse_name(_text(element, "name")), parse_flag(element.findtext("difficult")))


def _text(element: Any, path: str) -> str:
    if (text := element.findtext(path)) is None:
        raise ValueError(f"<{path.replace('/', '><')}> is missing")
    return text


find = PerImageFormat("VOC", ".xml", is_own, _parse).find
