"""Scene depth in metres, for fog: from a depth map where there is one, and from a stand-in otherwise."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.data.folders import Folders, fold
from fastdet.data.images import open_pages, values_of
from fastdet.data.parsing import reading
from fastdet.errors import FastdetError

NEAR, FAR = 30.0, 150.0

_SUFFIXES = {".png", ".tif", ".tiff", ".npy"}
_ROLE = re.compile(r"[_.-](depth|disparity|leftimg8bit)$")
_CITYSCAPES_BASELINE_TIMES_FOCAL = 0.209313 * 2262.52  # metres × pixels


def stand_in_depth(height: int, width: int) -> Tensor:
    """`[H, W]`, falling evenly from `FAR` at the top to `NEAR` at the bottom, as if looking along the ground."""
    return torch.linspace(FAR, NEAR, height)[:, None].expand(height, width)


class DepthMaps:
    """A folder of depth maps, each named like its image, with or without `_depth` or `_disparity`."""

    def __init__(self, folder: str | Path) -> None:
        self._files: dict[str, list[Path]] = defaultdict(list)
        for file in Folders().files(Path(folder), _SUFFIXES, depth=-1):
            self._files[_scene(file)].append(file)
        if not self._files:
            raise FastdetError(f"{folder}: not a folder of depth maps ({', '.join(sorted(_SUFFIXES))})")

    def find(self, image: Path) -> Path | None:
        files = [file for file in self._files.get(_scene(image), []) if file.resolve() != image.resolve()]
        if len(files) > 1:
            files = [file for file in files if file.parent.name == image.parent.name] or files
        if len(files) > 1:
            raise FastdetError(f"both {files[0]} and {files[1]} could be the depth map of {image}")
        return next(iter(files), None)


def read_depth(file: Path, height: int, width: int) -> Tensor:
    """Metres `[H, W]`. Floats are metres, 16-bit values 1/256 m, and `*_disparity.png` is Cityscapes' encoding."""
    values = _read_values(file)
    if values.ndim != 2 or values.dtype.itemsize < 2 or values.dtype.kind not in "fiu" or not values.size:
        raise FastdetError(f"{file}: a depth map needs one channel of 16-bit or floating-point values")
    if abs(values.shape[0] * width / (values.shape[1] * height) - 1) > 0.05:
        raise FastdetError(f"{file} is {values.shape[1]}×{values.shape[0]}, but its image is {width}×{height}")
    depth = torch.from_numpy(values.astype(np.float32))
    if file.stem.lower().endswith("disparity"):
        depth = _CITYSCAPES_BASELINE_TIMES_FOCAL * 256 / (depth - 1)
    elif values.dtype.kind != "f":
        depth = depth / 256
    depth = _fill_holes(depth).clamp(max=1e6)
    return F.interpolate(depth[None, None], (height, width), mode="bilinear")[0, 0]


def _scene(file: Path) -> str:
    return _ROLE.sub("", fold(file.stem))


def _read_values(file: Path) -> np.ndarray:
    if file.suffix.lower() == ".npy":
        with reading(file):
            return np.lib.format.open_memmap(file, "r").squeeze()
    with open_pages(file) as pages:
        return np.ma.filled(values_of(next(pages), file), 0).squeeze()


def _fill_holes(depth: Tensor) -> Tensor:
    """Sensors leave holes. Each takes the farther of the measurements on either side, as occluded background would."""
    known = depth > 0
    columns = torch.arange(depth.shape[1]).expand_as(depth)
    depth = depth.where(known, 0)
    left = depth.gather(1, columns.where(known, 0).cummax(1).values)
    right = depth.gather(1, columns.where(known, depth.shape[1] - 1).flip(1).cummin(1).values.flip(1))
    filled = torch.maximum(left, right)
    return filled.where(filled > 0, stand_in_depth(*depth.shape))
