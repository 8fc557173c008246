"""What a benchmark case declares: its contenders, how their outputs are compared, and its targets."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.checks import full_precision
from harness.timing import Call

OURS = "fastdet"
COMPILED = "torch.compile"
COPY = "copy"  # not a peer but a yardstick: it moves as many bytes and computes nothing
FLOOR = "floor"
ONNX = "onnxruntime"
PEERS = ("torchvision", "mmcv", "mmdet", ONNX, "eager", COMPILED)
LAYOUTS = {"channels_last": torch.channels_last, "NCHW": torch.contiguous_format}


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype  # of feature maps and weights; boxes and scores stay fp32
    peers: Collection[str]
    scale: float = 1
    ssd_outputs: tuple[Tensor, Tensor] | None = None

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def features(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    @property
    def tolerance(self) -> float:
        """The relative error that rounding explains in a feature map or its gradient."""
        return 1e-3 if full_precision(self.device, self.dtype) else 0.15 if self.dtype == torch.bfloat16 else 0.05


@dataclass(frozen=True)
class Contender:
    library: str
    variant: str
    call: Call
    saved_bytes: Callable[[], int] | None = None


@dataclass
class Work:
    """One case at one size. `check(ours, theirs)` raises `Mismatch` if two outputs differ."""

    setting: Setting
    size: str
    check: Callable[[Any, Any], object]
    moved_bytes: int  # each input read once and each output written once
    flops: int = 0
    contenders: list[Contender] = field(default_factory=list)

    def wants(self, library: str) -> bool:
        return library in (OURS, COPY) or library in self.setting.peers

    def add(self, library: str, call: Call, variant: str = "", saved_bytes: Callable[[], int] | None = None) -> None:
        if self.wants(library):
            self.contenders.append(Contender(library, variant, call, saved_bytes))


@dataclass(frozen=True)
class Target:
    """fastdet's `variant` (by default each) is `ratio` times better than `peer`, by default in its best variant."""

    peer: str
    ratio: float
    variant: str | None = None
    peer_variant: str | None = None
    measure: str = "median_ms"


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    build: Callable[[Setting], Work]
    cpu: Sequence[Target] = ()
    gpu: Sequence[Target] = ()
    ships_with: str | None = None  # for a whole detector, the peer that it needs; such a case has one size


def size_in_bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    """`fullgraph` makes a formula that reads from the device an error."""
    return torch.compile(formula, fullgraph=True, dynamic=False)


class Backward:
    """A call that runs only the backward pass. The forward pass runs once, in `prepare`."""

    def __init__(self, forward: Callable[[], Tensor], inputs: Sequence[Tensor], grad: Tensor) -> None:
        self.forward, self.inputs, self.grad = forward, inputs, grad

    def prepare(self) -> None:
        self.output = self.forward()
        self.grad = torch.empty_like(self.output).copy_(self.grad)  # in the layout that this contender produced

    def __call__(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.output, self.inputs, self.grad, retain_graph=True)
