"""LabelMe's JSON, one file for each image."""

import base64
import io
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from PIL import Image

from fastdet.data.folders import image_stem
from fastdet.data.formats.base import IGNORED, Object, enclosing_box
from fastdet.data.formats.per_image import Annotation, PerImageFormat
from fastdet.data.images import read_image
from fastdet.data.parsing import each, parse_name, parse_number, parse_size, read_json, reading
from fastdet.files import fold

_ALIKE = 4  # how far two thumbnails of one picture may differ in value, since LabelMe re-encodes it
_NO_AREA = ("point", "points", "line", "linestrip")

is_own = re.compile(rb'"shapes"\s*:\s*\[|"(shape_type|imagedata)"\s*:').search


def _parse(file: Path) -> Annotation | None:
    content = read_json(file)
    if not isinstance(content, dict) or not content.keys() & {"shapes", "imagePath", "imageData"}:
        return None
    with reading(file):
        shapes = content["shapes"]
        objects: dict[Any, list[Any]] = defaultdict(list)
        outlines = each(f"{file}, shape", shapes, _outline)
        for position, (shape, (name, points)) in enumerate(zip(shapes, outlines, strict=True)):
            if points and name != "_background_":  # shapes of one class and group are parts of one object
                objects[name, f"#{position}" if shape.get("group_id") is None else shape["group_id"]] += points
        return Annotation(
            [Object(enclosing_box(p), IGNORED if name == "__ignore__" else name) for (name, _), p in objects.items()],
            parse_size(content.get("imageHeight"), content.get("imageWidth")),
            image=_image(file, (content.get("imagePath") or "").strip(), embedded := bool(content.get("imageData"))),
            embedded=embedded,
            left_out=("shapes left out: points, lines and empty masks", sum(not points for _, points in outlines)),
        )


def _image(file: Path, written: str, embedded: bool) -> Path | None:
    """The picture that `imagePath` names, if it exists. Renumbering the files leaves that naming another one."""
    named = Path(os.path.normpath(file.parent / written.replace("\\", "/")))
    if image_stem(written) == written or not os.path.isfile(named):
        return None
    if fold(named.stem) == fold(file.stem):
        return named
    suffixes = named.suffix, ".jpg", ".jpeg", ".png", ".JPG", ".PNG", ".bmp", ".tif"
    namesakes = (folder / (file.stem + suffix) for folder in (named.parent, file.parent) for suffix in suffixes)
    options = [*dict.fromkeys(filter(os.path.isfile, namesakes)), named]
    if embedded:
        own, *others = (F.adaptive_avg_pool2d(read_image(path).float(), 16) for path in (file, *options))
        distances = [float((other - own).abs().mean()) for other in others]
        if min(distances) > _ALIKE:
            raise ValueError(f"imagePath names {named}, which is not the picture in imageData; correct imagePath")
        return options[distances.index(min(distances))]
    if len(options) > 1:
        raise ValueError(f"imagePath names {named}, but the file's own name means {options[0]}; correct imagePath")
    return named


def _outline(shape: Any) -> tuple[str, list[tuple[float, float]]]:
    points = [(parse_number(x), parse_number(y)) for x, y in shape["points"]]
    if shape.get("shape_type") == "circle":
        (x, y), rim = points
        radius = math.dist((x, y), rim)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    if shape.get("shape_type") == "mask":  # its corners are the first and the last pixel of its bitmap
        left, top, right, bottom = map(int, enclosing_box(points))
        bitmap = shape.get("mask") and Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
        box = bitmap.getbbox() if bitmap else (0, 0, right - left + 1, bottom - top + 1)
        points = [(left + box[0], top + box[1]), (left + box[2], top + box[3])] if box else []
    return parse_name(shape["label"]), [] if shape.get("shape_type") in _NO_AREA else points


find = PerImageFormat("LabelMe", ".json", is_own, _parse).find
