"""Opening safetensors files, and the checksum that fastdet's carry."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor


@contextmanager
def open_tensors(path: str | Path) -> Iterator[Any]:
    """`safe_open` by the file's descriptor, as it takes no name that is not UTF-8."""
    with open(path, "rb") as file, safe_open(f"/dev/fd/{file.fileno()}", "pt") as tensors:
        yield tensors


def checksum(header: Any, names: Iterable[str], tensor_of: Callable[[str], Tensor]) -> str:
    """The CRC-32 of a JSON `header`, and of each CPU tensor's name, dtype, shape and bytes, in order of name."""
    crc = zlib.crc32(json.dumps(header).encode())
    for name in sorted(names):
        tensor = tensor_of(name)
        crc = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc) if tensor.numel() else crc
    return f"{crc:08x}"
