"""Checkpoints: safetensors files that hold all that is needed to rebuild a detector."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastdet import models
from fastdet.errors import FastdetError
from fastdet.files import write_atomically
from fastdet.models import Detector

FORMAT = 1

_HEADER_KEY = "fastdet"
_STATE_PREFIX = "training/"


def save_model(model: Detector, path: str | Path, state: Mapping[str, Tensor] | None = None, **facts: Any) -> None:
    """Writes `model` atomically, with a run's `state` and any JSON `facts`, such as `step` and `category_ids`."""
    tensors = {**model.state_dict(), **{_STATE_PREFIX + name: tensor for name, tensor in (state or {}).items()}}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if name := _first_not_finite(tensors):
        raise FastdetError(f"{name} is no longer finite, so {path} was not written; train with a lower --lr")
    header = {"format": FORMAT, "model": model.name, "config": asdict(model.config), "class_names": model.class_names}
    write_atomically(Path(path), safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps({**facts, **header})}))


def read_header(path: Path) -> dict[str, Any] | None:
    """What a checkpoint of ours says about itself. None for any other file."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" and path.suffix.lower() != ".safetensors":  # its JSON follows an 8-byte length
        return None
    try:
        with safe_open(path, "pt") as tensors:
            header = json.loads((tensors.metadata() or {}).get(_HEADER_KEY, "null"))
    except (SafetensorError, ValueError) as error:
        raise FastdetError(f"{path} is cut short, damaged or not a checkpoint ({error})") from None
    if header is not None:
        _check_header(path, header)
    return header


def load_model(path: Path) -> Detector:
    """The detector in a checkpoint of ours, on the CPU and in eval mode."""
    header = _own_header(path)
    try:
        model = models.create(header["model"], class_names=header["class_names"], **saved_options(header["config"]))
    except (FastdetError, TypeError) as error:
        raise FastdetError(f"{path} holds a model that this version of fastdet cannot build: {error}") from None
    _fill(model.state_dict(), path, prefix="")
    return model.eval()


def saved_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """A saved model's options. One that fastdet 0.1.0 trained saw 16-bit images scaled by their full range."""
    return {"pixel_range": "full", **config}


def load_state(path: Path, state: Mapping[str, Tensor]) -> None:
    """Copies the run's state in a checkpoint into the live tensors of `state`."""
    _fill(state, path, _STATE_PREFIX)


def saved_step(path: Path) -> int:
    step = _own_header(path).get("step")
    if not isinstance(step, int):
        raise FastdetError(f"{path} was not written by a training run")
    return step


def _own_header(path: Path) -> dict[str, Any]:
    header = read_header(path)
    if header is None:
        raise FastdetError(f"{path} is not a fastdet checkpoint")
    return header


def _check_header(path: Path, header: Any) -> None:
    version = header.get("format") if isinstance(header, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise FastdetError(
            f"{path} has checkpoint format {version}, newer than the {FORMAT} known here: upgrade fastdet"
        )
    kinds = {"model": str, "config": dict, "class_names": list}
    whole = version == FORMAT and all(isinstance(header.get(name), kind) for name, kind in kinds.items())
    if not whole or not all(isinstance(name, str) for name in header["class_names"]):
        raise FastdetError(f"{path} is damaged: its header lacks a valid format, model, config or class_names")


@torch.no_grad()
def _fill(tensors: Mapping[str, Tensor], path: Path, prefix: str) -> None:
    with safe_open(path, "pt") as file:
        stored = {key for key in file.keys() if key.startswith(_STATE_PREFIX) == bool(prefix)}  # noqa: SIM118
        if odd := stored ^ {prefix + name for name in tensors}:
            raise FastdetError(f"{path} does not fit its own model: {min(odd)} is missing or unexpected")
        for name, tensor in tensors.items():
            value = file.get_tensor(prefix + name)
            if value.shape != tensor.shape:
                raise FastdetError(f"{path} does not fit its own model: {name} has the shape {list(value.shape)}")
            tensor.copy_(value)
    if broken := _first_not_finite(tensors):
        raise FastdetError(f"{path} is damaged: {broken} holds values that are not finite")


def _first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    # The extremes are NaN or infinite if any value is, and need no mask as large as the tensor.
    extremes = ((name, torch.stack(tensor.aminmax())) for name, tensor in tensors.items() if tensor.numel())
    return next((name for name, pair in extremes if not pair.isfinite().all()), None)
