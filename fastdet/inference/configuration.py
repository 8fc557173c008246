"""The configurations in which an optimized detector can run, and a copy of a model prepared for one of them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from fastdet.devices import preferred_layout
from fastdet.inference.batching import detect_in_frames
from fastdet.inference.convolutions import Choices, ChosenKernels
from fastdet.inference.protocol import Network
from fastdet.nn import Conv, DilatedConvChain
from fastdet.nn.folding import fold
from fastdet.nn.padding import input_channels

LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}

Chain = Literal["native", "triton", "cuDNN"]


@dataclass(frozen=True)
class InferenceConfig:
    """How an optimized detector runs: the layout of its feature maps, and which optimisations are on."""

    layout: Literal["NCHW", "channels_last"]
    padded: bool = False  # channels to multiples of 8
    fused: bool = False  # each convolution runs the fastest of its kernels
    parallel: bool = False  # independent branches overlap inside the CUDA graph
    chain: Chain | None = None  # None leaves any dilated chains as the model has them

    def __str__(self) -> str:
        traits = {
            "padded channels": self.padded,
            "fused convolutions": self.fused,
            "parallel streams": self.parallel,
            f"the {self.chain} chain": self.chain,
        }
        return ", ".join([self.layout, *(name for name, present in traits.items() if present)])


def default_config(model: Network, device: torch.device, dtype: torch.dtype) -> InferenceConfig:
    layout = model.layout or preferred_layout(device, dtype)
    return InferenceConfig("channels_last" if layout == torch.channels_last else "NCHW")


class Folded:
    """A folded copy of `source` that runs as `config` says. `choices` are the kernels of its fused convolutions."""

    def __init__(
        self,
        source: Network,
        device: torch.device,
        dtype: torch.dtype,
        config: InferenceConfig,
        choices: Choices | None = None,
    ) -> None:
        model: Any = cast(nn.Module, copy.deepcopy(source)).to(device).eval().requires_grad_(False)
        model.layout = LAYOUTS[config.layout]
        for chain in chains_of(model) if config.chain in ("native", "triton") else ():
            chain.implementation = cast(Any, config.chain)
        fold(model, dtype, model.layout, padded=config.padded, plain_chains=config.chain == "cuDNN")
        self.model: Network = model
        self.config, self.kernels = config, ChosenKernels({} if choices is None else choices)
        for layer in model.modules() if config.fused else ():
            if isinstance(layer, Conv):
                layer._chosen_kernels = self.kernels
        # A model with a forward pass or hooks of its own gets the batch that it expects, and normalises that itself.
        self._detect, self.pixel_format = model, dict[str, Any]()
        if model._has_stock_forward():
            self._detect = model._detect_normalized
            self.pixel_format = {"mean": model.config.mean, "std": model.config.std, "dtype": dtype}
            self.pixel_format |= {"memory_format": model.layout, "channels": input_channels(model.backbone)}

    def detect_in_frames(self, pixels: Tensor, frames: Tensor) -> list[Tensor]:
        """As `fastdet.inference.batching.detect_in_frames`, for `pixels` that were prepared in `pixel_format`."""
        return detect_in_frames(self._detect, pixels, frames)


def chains_of(model: Network) -> Iterator[DilatedConvChain]:
    return (layer for layer in model.modules() if isinstance(layer, DilatedConvChain))
