"""Reads another library's checkpoint without running any code that it names."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals

from fastdet.errors import FastdetError

# What MMEngine's runner and torchvision's training script save beside the weights: logs and arguments. An inert
# stand-in takes the place of each, so none of these is imported or called.
_BOOKKEEPING = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    "argparse.Namespace",
)


class _Ignored:
    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: dict[str, Tensor]
    meta: Mapping[str, Any]


def read_checkpoint(path: Path) -> Checkpoint:
    """The weights in a `torch.save` or safetensors file, bare or under `state_dict` or `model`, and its `meta`."""
    content = _read(path)
    if not isinstance(content, Mapping):
        raise FastdetError(f"{path} holds a {type(content).__name__}, not a state dict")
    state = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), Mapping)), content)
    weights = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", key): value  # left by DistributedDataParallel and torch.compile
        for key, value in state.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }
    meta = content.get("meta")
    return Checkpoint(path, weights, meta if isinstance(meta, Mapping) else {})


def _read(path: Path) -> object:
    if not path.is_file():
        raise FastdetError(f"{path} is not a file")
    with path.open("rb") as file:
        is_pickle = file.peek().startswith((b"PK", pickle.PROTO))
        try:
            return safetensors.torch.load(file.read()) if path.suffix.lower() == ".safetensors" else _unpickle(file)
        except Exception as error:  # a damaged file can fail anywhere in the unpickler, with any type of error
            if is_pickle and isinstance(error, pickle.UnpicklingError):
                needed = re.search(r"GLOBAL (\S+)", str(error))
                raise FastdetError(_how_to_extract(path, needed[1] if needed else "of an unknown kind")) from None
            raise FastdetError(f"{path} is not a PyTorch checkpoint, or it is cut short or damaged") from error


@contextmanager
def _stand_ins() -> Iterator[None]:
    """Sets aside whatever else is allowed under their names, as by `fastdet.patch`: torch would pick either."""
    before = get_safe_globals()
    clear_safe_globals()
    add_safe_globals([entry for entry in before if not (isinstance(entry, tuple) and entry[1] in _BOOKKEEPING)])
    add_safe_globals([(_Ignored, name) for name in _BOOKKEEPING])
    try:
        yield
    finally:
        clear_safe_globals()
        add_safe_globals(before)


def _require_whole(file: BinaryIO) -> None:
    """`torch.save` writes a CRC for each tensor, unless told to write 0, and `torch.load` never looks at it."""
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.CRC:
                    archive.read(member)
    file.seek(0)


def _unpickle(file: BinaryIO) -> object:
    _require_whole(file)
    with _stand_ins(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about pickle protocols, for files that are then refused anyway
        return torch.load(file, map_location="cpu", weights_only=True)


def _how_to_extract(path: Path, needed: str) -> str:
    return (
        f"{path} holds a pickled Python object ({needed}). Loading one can run any code, so fastdet does not. "
        "If you trust the file, extract its weights in the environment that wrote it, and load weights.pth:\n"
        f"    saved = torch.load({str(path)!r}, map_location='cpu', weights_only=False)\n"
        "    saved = saved.get('state_dict', saved.get('model', saved)) if isinstance(saved, dict) else saved\n"
        "    torch.save(saved if isinstance(saved, dict) else saved.state_dict(), 'weights.pth')"
    )
