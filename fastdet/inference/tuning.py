"""Autotuning: times a detector's configurations on the GPU, and caches the fastest on disk."""

import hashlib
import math
import os
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
from torch import Tensor, nn

from fastdet._version import __version__
from fastdet.devices import changed, uses_tensor_cores
from fastdet.files import write_atomically
from fastdet.inference.checks import first_line, relative_error
from fastdet.inference.configuration import Folded, InferenceConfig, chains_of, default_config
from fastdet.inference.convolutions import Choices
from fastdet.inference.cuda_graph import CAPTURING, GraphCache
from fastdet.inference.protocol import Network
from fastdet.nn.heads import MultiboxHead
from fastdet.nn.padding import input_channels
from fastdet.nn.rpn import RegionProposalNetwork
from fastdet.ops import triton

Shape = tuple[int, int, int]  # a batch's images, height and width

_SSD_PIXELS = 300 * 300


@dataclass(frozen=True)
class Trial:
    """A configuration's time for one batch, or the reason why it was rejected."""

    form: InferenceConfig  # the cache files store it under this key
    milliseconds: float | None = None
    problem: str | None = None

    def __str__(self) -> str:
        return f"{self.form}: {self.problem or f'{self.milliseconds:.3f} ms'}"


@dataclass
class Tuning:
    """What was timed on a batch of one `shape`."""

    shape: Shape
    trials: list[Trial] = field(default_factory=list)
    choices: Choices = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # of single convolutions' kernels

    @property
    def fastest(self) -> InferenceConfig | None:
        timed = {trial.form: trial.milliseconds for trial in self.trials if trial.milliseconds is not None}
        return min(timed, key=timed.__getitem__, default=None)


def size_class(shape: Shape) -> int:
    """Batches share a tuning if their pixels are within a factor of 4. For SSD300 the limits are 1, 4, 16... images."""
    return ((math.ceil(math.prod(shape) / _SSD_PIXELS) - 1).bit_length() + 1) // 2


def tuning_for(model: Network, device: torch.device, dtype: torch.dtype, shape: Shape) -> Tuning:
    """The remembered tuning of this GPU, model and size of batch, or else a new one."""
    file = _file_for(model, device, dtype, shape)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Tuning)
    # cuDNN keeps the first algorithm that it uses for a shape, so the search covers the checks too.
    with CAPTURING, changed(torch.backends.cudnn, benchmark=True), torch.cuda.device(device):
        tuning = _Tuner(model, device, dtype, shape).run()
    if tuning.fastest is None:
        warnings.warn(f"{model.name} runs without a CUDA graph, since that failed as {tuning.trials[0]}", stacklevel=2)
    elif not any("OutOfMemory" in str(trial) for trial in tuning.trials):  # which another process may not meet
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, msgspec.json.encode(tuning))
        except OSError as error:
            warnings.warn(f"the next process will tune {model.name} again: {error}", stacklevel=2)
    return tuning


def _file_for(model: Network, device: torch.device, dtype: torch.dtype, shape: Shape) -> Path:
    """The cache file. Its name is a hash of all that the timings depend on, which excludes the weights' values."""
    software = __version__, torch.__version__, torch.backends.cudnn.version(), triton.obstacle(device, dtype)
    hardware = torch.cuda.get_device_name(device), uses_tensor_cores(device, dtype), torch.backends.cudnn.enabled
    network = repr(model), model.layout, [chain.implementation for chain in chains_of(model)]
    digest = hashlib.sha256(repr((software, hardware, network, dtype, size_class(shape))).encode()).hexdigest()
    cache = os.environ.get("FASTDET_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastdet")
    return Path(os.path.expanduser(cache), f"{digest[:32]}.json")


class _Tuner:
    """Starts from the plain configuration, and keeps each change that agrees with it and saves time."""

    def __init__(self, model: Network, device: torch.device, dtype: torch.dtype, shape: Shape) -> None:
        self.model, self.device, self.dtype, self.tuning = model, device, dtype, Tuning(shape)
        self.wanted: list[Tensor] | None = None

    def run(self) -> Tuning:
        plain, tensor_cores = (
            default_config(self.model, self.device, self.dtype),
            uses_tensor_cores(self.device, self.dtype),
        )
        chains = self._chains()
        self._try(replace(plain, chain=chains[0]))
        changes: list[dict[str, Any]] = [{"layout": "NCHW" if plain.layout == "channels_last" else "channels_last"}]
        changes += [{"padded": True}] * tensor_cores + [{"fused": True}, {"parallel": True}]
        for change in changes + [{"chain": chain} for chain in chains[1:]]:
            if best := self.tuning.fastest:
                self._try(replace(best, **change))
        return self.tuning

    def _chains(self) -> list[Any]:
        """The kernels that the model's chains may use, unless it has none or its owner has chosen."""
        if {chain.implementation for chain in chains_of(self.model)} != {"auto"}:
            return [None]
        return ["native", *["triton"] * (not triton.obstacle(self.device, self.dtype)), "cuDNN"]

    def _try(self, config: InferenceConfig) -> None:
        try:
            trial = self._time(config)
        except Exception as failure:  # of cuDNN, of Triton, or of a model that cannot be captured
            trial = Trial(config, problem=first_line(failure))
        self.tuning.trials.append(trial)

    def _time(self, config: InferenceConfig) -> Trial:
        folded = Folded(self.model, self.device, self.dtype, config, self.tuning.choices)
        pixels, run = self._pixels(folded.model), partial(_maps_of, folded.model)
        if self.wanted is None:
            self.wanted = run(pixels)
        elif config.fused:
            folded.kernels.tolerance = self._tolerance() / 4
            run(pixels)
            folded.kernels.tolerance = None
            self.tuning.problems += folded.kernels.problems.values()
        found, milliseconds = GraphCache(self.device).time(run, pixels, parallel=config.parallel)
        if not (error := relative_error(found, self.wanted)) <= self._tolerance():
            return Trial(config, problem=f"its maps differ from the plain configuration's by {error:.2g}")
        return Trial(config, milliseconds)

    def _pixels(self, model: Network) -> Tensor:
        """The same noise for every configuration."""
        images, *size = self.tuning.shape
        pixels = torch.zeros(images, input_channels(model.backbone), *size, device=self.device, dtype=self.dtype)
        pixels[:, :3] = torch.randn(3, *size, device="cpu", generator=torch.Generator().manual_seed(0)).to(pixels)
        return model.fit_pixels(pixels).contiguous(memory_format=cast(torch.memory_format, model.layout))

    def _tolerance(self) -> float:
        """The relative error allowed in a feature map. Hundreds of layers in half precision or TF32 stay within it."""
        if self.dtype == torch.bfloat16:
            return 0.15
        return 0.02 if self.dtype == torch.float16 or uses_tensor_cores(self.device, self.dtype) else 1e-3


def _maps_of(model: Network, pixels: Tensor) -> list[Tensor]:
    """Detects, and returns what the dense heads read and predict. Past them, rounding may pick other boxes."""
    maps = model.pyramid(model.backbone([pixels]))
    predicted: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in cast(nn.Module, model).modules():
            if isinstance(layer, MultiboxHead | RegionProposalNetwork):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, outputs: predicted.extend(outputs)))
        model._detect_in(maps, pixels, None)
    return [*maps, *predicted]
