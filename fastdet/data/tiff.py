"""TIFF's pages, with their bands and no-data values. tifffile decodes them, and this gives the samples a meaning."""

import logging
import math
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPage

_REDUCED_OR_MASK = 0b101
_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
_JPEGS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # whose decoder turns YCbCr into RGB itself

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it complains of GDAL's usual no-data values


def pages(file: TiffFile) -> Iterator[TiffPage]:
    """All but the thumbnails, overviews and masks, as aerial images have them."""
    for page in file.pages:
        if page.index == 0 or not page.aspage().subfiletype & _REDUCED_OR_MASK:
            yield page.aspage()
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if not file.pages or struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0]:
        raise ValueError(f"it is damaged or cut short at its image number {len(file.pages) + 1}")


def samples(page: TiffPage, path: Path) -> np.ndarray:
    """Grey `[H, W, 1]` or RGB `[H, W, 3]`, as it is stored: not yet upright."""
    if page.imagelength * page.imagewidth > (limit := 2 * (Image.MAX_IMAGE_PIXELS or np.inf)):
        raise ValueError(f"its size exceeds limit of {limit} pixels")
    ends = [offset + length for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if len(ends) < math.prod(page.chunked) or max(ends) > page.parent.filehandle.size:
        raise ValueError("the file is truncated")  # tifffile would fill in zeros
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate bands, H, W, interleaved bands]
    values, kind = np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1), page.photometric
    if values.dtype.kind == "c":
        raise ValueError("its values are complex numbers")
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return colours.T.astype(np.uint8)[values[..., 0].astype(np.uint16)]
    if kind in _PILLOW_MODES and not (kind == PHOTOMETRIC.YCBCR and page.compression in _JPEGS):
        mode = _PILLOW_MODES[PHOTOMETRIC(kind)]
        high_bytes = (values[..., : Image.getmodebands(mode)] >> page.bitspersample - 8).astype(np.uint8)
        return np.array(Image.frombytes(mode, values.shape[1::-1], high_bytes.tobytes()).convert("RGB"))
    bands = values.shape[2] - sum(extra != 0 for extra in page.extrasamples)  # those that are no alpha
    if bands not in (1, 3):
        used = "three are read, as red, green and blue" if bands > 3 else "is read, as grey"
        warnings.warn(f"{path.parent}: of a TIFF's {bands} bands, the first {used}", stacklevel=1)
    values = values[..., : 3 if bands >= 3 else 1]
    white = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
    if white < 255 and values.dtype.kind in "bu":
        values, white = values.astype(np.uint8) * (255 // white), 255
    return white - values if kind == PHOTOMETRIC.MINISWHITE and values.dtype.kind != "i" else values


def masked(values: np.ndarray, page: TiffPage) -> np.ndarray:
    """Deep values, with a mask over those that GDAL's tag declares to be no data."""
    if values.dtype == np.uint8 or (declared := page.tags.valueof("GDAL_NODATA")) is None:
        return values
    nodata = np.float64(str(declared).replace(",", "."))  # the tag is text, so a float's last digits may differ
    return np.ma.masked_where(np.isclose(values, nodata, 1e-6 * (values.dtype.kind == "f"), 0), values, copy=False)
