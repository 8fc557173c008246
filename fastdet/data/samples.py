"""Reads images and targets as users' own code holds them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from fastdet.data.images import read_interleaved, values_of
from fastdet.errors import FastdetError
from fastdet.pixels import PixelRange, to_image


def read_any(image: object, pixel_range: PixelRange, where: str) -> Tensor:
    """uint8 `[3, H, W]` from a path, a PIL image or a NumPy array, as `read_image` would give it from a file."""
    if isinstance(image, PngImageFile | TiffImageFile) and image.tile and image.filename and not image.tell():
        image = os.fsdecode(image.filename)  # Pillow has not decoded it yet, and would lose deep colour
    if isinstance(image, str | os.PathLike):
        if (path := Path(image).expanduser()).is_dir():
            raise FastdetError(f"{path} is a folder: fastdet.data.list_images([folder]) gives its images")
        return read_interleaved(path, pixel_range)
    if isinstance(image, Image.Image):
        try:
            return to_image(values_of(image), pixel_range)
        except (OSError, ValueError, SyntaxError) as error:  # Pillow decodes only now
            raise FastdetError(f"{where}: cannot read the image: {error}") from error
    if not isinstance(image, np.ndarray):
        raise FastdetError(
            f"{where} must be a path, a PIL image, a NumPy array or a tensor, got a {type(image).__name__}"
        )
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise FastdetError(f"{where}: an array must be [H, W], or [H, W, C] with 1 to 4 channels, got {[*image.shape]}")
    if image.dtype.kind not in "fiu" or image.dtype == np.int64:  # no sensor's type, but NumPy's default for lists
        raise FastdetError(f"{where}: an array must hold floats, or integers of up to 32 bits, got {image.dtype}")
    colours = image[..., : 3 if image.shape[2] > 2 else 1] if image.ndim == 3 else image[..., None]  # without alpha
    if image.dtype.kind == "f" and isinstance(pixel_range, str) and -0.01 <= colours.min() <= colours.max() <= 1.01:
        pixel_range = (0, 1)  # an ordinary picture, as libraries hold one in floats
    try:
        return to_image(colours, pixel_range)
    except ValueError as error:
        raise FastdetError(f"{where}: {error}") from error


def as_pixels(image: Any, where: str) -> Tensor:
    """uint8 `[3, H, W]` from PIL, NumPy `[H, W, C]` or a tensor `[C, H, W]`, of bytes or of floats in 0 to 1."""
    if isinstance(image, Image.Image):
        image = np.array(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        image = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
    if not isinstance(image, Tensor) or image.ndim != 3 or len(image) not in (1, 3) or not image.numel():
        got = list(image.shape) if isinstance(image, Tensor) else type(image).__name__
        raise FastdetError(
            f"{where}: the image must be a PIL image, a NumPy [H, W, 3] or a tensor [3, H, W], got {got}"
        )
    image = image.as_subclass(Tensor).detach().cpu()
    if image.is_floating_point() and image.min() >= -0.01 and image.max() <= 1.01:
        image = (image.float() * 255).round().clamp(0, 255).byte()
    if image.dtype != torch.uint8:
        raise FastdetError(
            f"{where}: the image must hold bytes, or floats in 0 to 1, but is {image.dtype} from "
            f"{image.float().min():g} to {image.float().max():g}. The model normalises it, so leave that out"
        )
    return image.expand(3, -1, -1)


def as_columns(target: Any, classes: int | None, where: str) -> dict[str, np.ndarray]:
    """The arrays of a `Record`, from `boxes`, `labels` and any of `iscrowd`, `difficult` and `area`."""
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        got = f"the keys {list(target)}" if isinstance(target, Mapping) else f"a {type(target).__name__}"
        raise FastdetError(f"{where}: the target must be a dict with boxes and labels, got {got}")
    boxes = target["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = F.convert_bounding_box_format(boxes, new_format="XYXY")
    boxes, labels = _numbers(boxes, "boxes", where), _numbers(target["labels"], "labels", where)
    boxes = boxes if boxes.size else np.empty((0, 4))
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        raise FastdetError(f"{where}: boxes must be [N, 4] and labels [N], got {[*boxes.shape]} and {[*labels.shape]}")
    if (wrong := ~(np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1))).any():
        raise FastdetError(f"{where}: the box {boxes[wrong][0].tolist()} is no (x1, y1, x2, y2). Is it (x, y, w, h)?")
    if classes is not None and (wrong := ~np.isin(labels, np.arange(classes))).any():
        raise FastdetError(
            f"{where}: the label {labels[wrong][0]:g} is outside 0 to {classes - 1}. torchvision counts from 1 and "
            "keeps 0 for the background, which has no label here: if yours do, subtract 1"
        )
    columns = {"boxes": boxes, "labels": labels.astype(np.int64), "area": (boxes[:, 2:] - boxes[:, :2]).prod(1)}
    for name, kind in (("iscrowd", bool), ("difficult", bool), ("area", float)):
        column = _numbers(target[name], name, where) if name in target else columns.get(name, 0 * labels)
        if column.shape == labels.shape:
            columns[name] = column.astype(kind)
        elif name != "area" and column.any():  # a transform that drops boxes often leaves these as they were
            raise FastdetError(f"{where}: {name} must have one value for each of {len(labels)} boxes")
        columns.setdefault(name, np.zeros(len(labels), bool))
    return columns


def _numbers(values: Any, name: str, where: str) -> np.ndarray:
    try:
        return np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64)
    except (TypeError, ValueError):
        raise FastdetError(f"{where}: {name} must hold numbers, got {values!r:.80}") from None
