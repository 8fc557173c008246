"""Checkpoints: safetensors files that hold all that is needed to rebuild a detector."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any, Final, Literal

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.fields import check_fields, field_types
from fastdet.files import write_atomically
from fastdet.models import registry
from fastdet.models.detector import Detector
from fastdet.tensor_files import checksum, open_tensors

FORMAT: Final = 2  # rises whenever an older release could not read a new file

_HEADER_KEY = "fastdet"
_STATE_PREFIX = "training/"


@dataclass(frozen=True)
class _Header:
    """What every checkpoint says. A run adds more."""

    format: Literal[1, 2]
    model: str
    config: dict[str, Any]
    class_names: list[str]

    def __post_init__(self) -> None:
        check_fields(self)


def save_model(model: Detector, path: str | Path, state: Mapping[str, Tensor] | None = None, **facts: Any) -> None:
    """Writes a checkpoint atomically. A model that `fastdet.load` could not rebuild is refused.

    Args:
        model: A registered model, whose layers must still be those that its options build.
        path: The file, which is replaced if it exists.
        state: A run's tensors, such as the optimiser's, by name.
        **facts: JSON values for the header, such as `step` and `category_ids`.
    """
    require_loadable(model)
    tensors = {**model.state_dict(), **{_STATE_PREFIX + name: tensor for name, tensor in (state or {}).items()}}
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    if name := _first_not_finite(tensors):
        raise FastdetError(f"{name} is no longer finite, so {path} was not written; train with a lower --lr")
    header = asdict(_Header(FORMAT, model.name, asdict(model.config), model.class_names))
    if not (module := type(model).__module__).startswith("fastdet."):
        header |= {"module": module, "package": _package_of(module)}
    header = {**facts, **header}
    header.pop("checksum", None)
    header["checksum"] = checksum(header, tensors, tensors.__getitem__)
    write_atomically(Path(path), safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))


def require_loadable(model: Detector) -> None:
    """Raises unless the model's name and options build the same layers again."""
    if not isinstance(model, Detector):
        raise FastdetError(f"only a Detector can be saved, got a {type(model).__name__}. If that wraps one, pass it")
    remedy = "Build such layers in a subclass, and pass it to fastdet.models.register: see docs/models/your-own.md"
    if model.name not in registry.MODELS:
        raise FastdetError(f"{model.name!r} could not be loaded again, as no model has that name. {remedy}")
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        rebuilt = registry.create(model.name, **vars(model.config))
    if odd := _structure(model) ^ _structure(rebuilt):
        part = min(name for name, _ in odd) or "class"
        raise FastdetError(
            f"this {model.name} could not be loaded again: its {part} is not what it is built with. {remedy}"
        )


def _structure(model: Detector) -> set[tuple[str, object]]:
    def kind(layer: nn.Module) -> object:
        is_norm = isinstance(layer, nn.SyncBatchNorm | nn.BatchNorm2d)  # the one stands in for the other
        geometry = [getattr(layer, name, None) for name in ("stride", "padding", "dilation")]
        return "batch norm" if is_norm else f"{type(layer).__qualname__} {geometry}"

    layers = {(name, kind(layer)) for name, layer in model.named_modules()}
    return layers | {(name, tensor.shape) for name, tensor in model.state_dict().items()}


@functools.cache
def _package_of(module: str) -> str | None:
    return next(iter(packages_distributions().get(module.partition(".")[0], [])), None)


def _unregistered(header: Mapping[str, Any]) -> str:
    """Nothing that a file names is ever imported, so the user is told what to import."""
    module, package, start = header.get("module"), header.get("package"), f"unknown model {header['model']!r}"
    if not module:
        return f"{start}. Upgrade fastdet, or register a model of that name"
    if module == "__main__":
        return f"{start}. The script that saved it defined it: register it again before loading"
    install = f"install the package {package!r} and " if package else ""
    return f"{start}. If you trust the file, {install}import {module!r} before loading it"


def read_header(path: Path) -> dict[str, Any] | None:
    """What a checkpoint of ours says about itself. None for any other file."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" and path.suffix.lower() != ".safetensors":  # its JSON follows an 8-byte length
        return None
    try:
        with open_tensors(path) as tensors:
            header = json.loads((tensors.metadata() or {}).get(_HEADER_KEY, "null"))
    except (SafetensorError, ValueError) as error:
        raise FastdetError(f"{path} is cut short, damaged or not a checkpoint ({error})") from None
    if header is not None:
        _check_header(path, header)
    return header


def load_model(path: Path) -> Detector:
    """The detector in a checkpoint of ours, on the CPU and in eval mode."""
    header = _own_header(path)
    if header["model"] not in registry.MODELS:
        raise FastdetError(f"{path} holds a model that fastdet cannot build: {_unregistered(header)}")
    try:
        model = registry.create(header["model"], class_names=header["class_names"], **saved_options(header["config"]))
    except (FastdetError, TypeError) as error:
        raise FastdetError(f"{path} holds a model that this version of fastdet cannot build: {error}") from None
    _fill(model.state_dict(), path, prefix="")
    return model.eval()


def saved_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """A saved model's options. One that fastdet 0.1.0 trained saw 16-bit images scaled by their full range."""
    return {"pixel_range": "full", **config}


def load_state(path: Path, state: Mapping[str, Tensor]) -> None:
    """Copies the run's state in a checkpoint into the live tensors of `state`."""
    _own_header(path)
    _fill(state, path, _STATE_PREFIX)


def saved_step(path: Path) -> int:
    step = _own_header(path).get("step")
    if not isinstance(step, int):
        raise FastdetError(f"{path} was not written by a training run")
    return step


def _own_header(path: Path) -> dict[str, Any]:
    """The header of a file that is whole. Format 1 has no checksum."""
    header = read_header(path)
    if header is None:
        raise FastdetError(f"{path} is not a fastdet checkpoint")
    if (stated := header.pop("checksum", None)) or header["format"] > 1:
        with open_tensors(path) as file:
            if stated != checksum(header, file.keys(), file.get_tensor):
                raise FastdetError(f"{path} is damaged: its checksum does not match its content")
    return header


def _check_header(path: Path, header: Any) -> None:
    version = header.get("format") if isinstance(header, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise FastdetError(
            f"{path} has checkpoint format {version}, newer than the {FORMAT} known here: upgrade fastdet"
        )
    found: dict[str, Any] = dict.fromkeys(field_types(_Header)) | (header if isinstance(header, dict) else {})
    try:
        _Header(**{name: found[name] for name in field_types(_Header)})
    except FastdetError as error:
        raise FastdetError(f"{path} is damaged: in its header, {error}") from None


@torch.no_grad()
def _fill(tensors: Mapping[str, Tensor], path: Path, prefix: str) -> None:
    with open_tensors(path) as file:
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
