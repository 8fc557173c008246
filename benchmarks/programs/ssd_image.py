"""Hands one image of a real SSD's outputs to the `ssd-nms` case, whose program cannot read an .npz file."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from programs import BenchmarkError

CASES = ("ssd-nms", "ssd-nms-agnostic", "ssd-nms-soft")


@contextlib.contextmanager
def offered(path: Path | None) -> Iterator[None]:
    """Programs started inside find the first image of `path`, or else of `FASTDET_TEST_DATA`'s ssd_outputs.npz."""
    if path is None and (folder := os.environ.get("FASTDET_TEST_DATA")):
        path = next(Path(folder).glob("ssd_outputs.npz"), None)
    if path is None:
        yield
        return
    with tempfile.NamedTemporaryFile("w") as file, mock.patch.dict(os.environ, FASTDET_SSD_IMAGE=file.name):
        boxes, scores = _first_image(path)
        print(*scores.shape, *boxes.ravel().tolist(), *scores.ravel().tolist(), file=file, flush=True)
        yield


def _first_image(path: Path) -> tuple[np.ndarray, np.ndarray]:
    expected = f"{path} must be an .npz file that holds finite boxes [B, N, 4] and scores [B, N, C]"
    try:
        with np.load(path) as arrays:
            boxes, scores = arrays["boxes"].astype(np.float32), arrays["scores"].astype(np.float32)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BenchmarkError(expected) from error
    if scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4) or not scores.size:
        raise BenchmarkError(f"{expected}, not {list(boxes.shape)} and {list(scores.shape)}")
    if not (np.isfinite(boxes[0]).all() and np.isfinite(scores[0]).all()):
        raise BenchmarkError(expected)
    return boxes[0], scores[0]
