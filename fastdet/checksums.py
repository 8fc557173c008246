"""The checksum that saved weights carry."""

import json
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def checksum(header: Any, names: Iterable[str], tensor_of: Callable[[str], Tensor]) -> str:
    """The CRC-32 of a JSON `header`, and of each CPU tensor's name, dtype, shape and bytes, in order of name."""
    crc = zlib.crc32(json.dumps(header).encode())
    for name in sorted(names):
        tensor = tensor_of(name)
        crc = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc) if tensor.numel() else crc
    return f"{crc:08x}"
