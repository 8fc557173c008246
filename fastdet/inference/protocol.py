"""What inference needs of a model."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastdet.nn.boxes import Candidates, Detections

Detect = Callable[[Tensor, Tensor], Detections]


class Configured(Protocol):
    """A detector, optimised or not."""

    @property
    def config(self) -> Any: ...


class Network(Configured, Protocol):
    """An `nn.Module` with these members, as `fastdet.models.Detector` describes them."""

    name: str
    layout: torch.memory_format | None
    capturable: bool
    backbone: Any

    @property
    def class_names(self) -> list[str]: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...

    def __call__(self, batch: Tensor, image_sizes: Tensor | None = None) -> Detections: ...
    def fit_pixels(self, pixels: Tensor) -> Tensor: ...
    def pyramid(self, maps: list[Tensor]) -> list[Tensor]: ...
    def network(self, batch: Tensor, image_sizes: Tensor | None = None) -> Candidates: ...
    def postprocess(self, candidates: Candidates) -> Detections: ...
    def _detect_in(self, levels: list[Tensor], batch: Tensor, image_sizes: Tensor | None) -> Detections: ...
    def input_size(self, height: int, width: int) -> tuple[int, int]: ...
    def padded_size(self, height: int, width: int) -> tuple[int, int]: ...
    def modules(self) -> Iterator[nn.Module]: ...
