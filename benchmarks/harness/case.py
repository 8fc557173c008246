"""What a benchmark case declares: its contenders, how their outputs are compared, and its targets."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from harness.checks import full_precision
from harness.results import COPY, OURS, Entry
from harness.targets import Bound, Target
from harness.timing import Call

COMPILED = "torch.compile"
ONNX = "onnxruntime"
LAYOUTS = {"channels_last": torch.channels_last, "NCHW": torch.contiguous_format}


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype  # of feature maps and weights; boxes and scores stay fp32
    peers: Collection[str] = ()
    scale: float = 1
    seconds: float = 0  # the timing budget of a case
    rounds: int = 1  # the fewest turns of each contender, whatever the budget
    ssd_outputs: tuple[Tensor, Tensor] | None = None

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def features(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, half)

    @property
    def tolerance(self) -> float:
        """The relative error that rounding explains in a feature map or its gradient."""
        return 1e-3 if full_precision(self.device, self.dtype) else 0.15 if self.dtype == torch.bfloat16 else 0.05


@dataclass(frozen=True)
class Contender:
    library: str
    call: Call
    variant: str = ""
    set_up: Call | None = None  # runs first. Its output is the one that is checked, and the memory it keeps counts
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered around each call, outside the clock
    extra: Callable[[Entry], dict[str, float]] | None = None  # more figures, once it has been timed


@dataclass
class Work:
    """Calls to check and then time. `check(ours, theirs)` raises `Mismatch` if two outputs differ."""

    setting: Setting
    size: str
    check: Callable[[Any, Any], object]
    moved_bytes: int = 0  # each input read once and each output written once. With it, a GPU starts from a cold cache
    flops: int = 0
    images: int = 0  # in a call, for the figure `fps`
    contenders: list[Contender] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)

    def add(self, library: str, call: Call, variant: str = "", **options: Any) -> None:
        """Adds a `Contender`, unless it is a peer that this run leaves out."""
        if library in (OURS, COPY) or library in self.setting.peers:
            self.contenders.append(Contender(library, call, variant, **options))


@dataclass
class Measured:
    """The figures of a case that takes its own measurements."""

    size: str
    entries: list[Entry]
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    build: Callable[[Setting], Work | Measured]
    cpu: Sequence[Target | Bound] = ()
    gpu: Sequence[Target | Bound] = ()
    fp32_only: bool = False
    simulator: str | None = None  # the simulated GPU that it runs on, in place of this machine's device


@dataclass(frozen=True)
class Suite:
    """Cases that share their options and their table."""

    cases: Callable[[Namespace], Sequence[Case]]
    add_options: Callable[[ArgumentParser], object] = lambda parser: None
    peers: Sequence[str] = ()
    gpu_peers: Sequence[str] = ()  # those of them that a CPU runs only when asked
    gpu_dtypes: Sequence[torch.dtype] = (torch.float16, torch.float32)
    cpu_seconds: float = 2
    gpu_seconds: float = 0.5
    rounds: int = 3


def in_fp32(*cases: Case) -> list[Case]:
    """Marks cases on boxes and scores alone, which a run's dtype does not change."""
    return [replace(case, fp32_only=True) for case in cases]


def size_in_bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    """`fullgraph` makes a formula that reads from the device an error."""
    return torch.compile(formula, fullgraph=True, dynamic=False)


class Backward:
    """A call that runs only the backward pass. The forward pass runs once, in the first call."""

    def __init__(self, forward: Callable[[], Tensor], inputs: Sequence[Tensor], grad: Tensor) -> None:
        self.forward, self.inputs, self.grad = forward, inputs, grad
        self.output: Tensor | None = None

    def __call__(self) -> tuple[Tensor, ...]:
        if self.output is None:
            self.output = self.forward()
            self.grad = torch.empty_like(self.output).copy_(self.grad)  # in the layout that this contender produced
        return torch.autograd.grad(self.output, self.inputs, self.grad, retain_graph=True)
