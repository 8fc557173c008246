"""Compares every op, forward and backward, with its reference on the CPU; then a training step and a CUDA graph."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from fastdet import ops
from fastdet.devices import changed, fastest_dtype, uses_tensor_cores
from fastdet.diagnostics.cases import BOX_CASES, FEATURE_CASES, Case, Inputs
from fastdet.diagnostics.network import SIDE, Miniature
from fastdet.inference.configuration import LAYOUTS
from fastdet.inference.cuda_graph import GraphCache
from fastdet.nn.boxes import Targets
from fastdet.ops import reference

CPU = torch.device("cpu")
Pairs = Iterator[tuple[Tensor, Tensor]]  # what was computed, and what should have been


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Precision:
    """`tolerance` is of the error's norm over the reference's.

    With fewer bits, rounding flips a few ReLUs, and each flip changes the gradients by far more than one rounding.
    """

    name: str
    dtype: torch.dtype
    tolerance: float


FLOAT32, TF32 = Precision("float32", torch.float32, 1e-4), Precision("TF32", torch.float32, 5e-2)
FLOAT16, BFLOAT16 = Precision("float16", torch.float16, 5e-2), Precision("bfloat16", torch.bfloat16, 0.15)
_STEP_SLACK = 0.02  # among a whole step's ReLUs, even the rounding of float32 may flip one


def check_ops(device: torch.device, graphs: bool = True) -> Iterator[Outcome]:
    """One outcome for each op, and for each layout and precision of those that take feature maps.

    Then one for a training step in each precision that training may pick, and on a GPU one for CUDA `graphs`.
    """
    for name, case in BOX_CASES.items():
        yield _judge(name, FLOAT32, _op_pairs(case, device, torch.float32, torch.contiguous_format))
    for name, case in FEATURE_CASES.items():
        for precision in _precisions(device):
            for title, layout in LAYOUTS.items():
                pairs = _op_pairs(case, device, precision.dtype, layout)
                yield _judge(f"{name}, {precision.name}, {title}", precision, pairs)
    for precision in _precisions(device):
        if precision.dtype in (torch.float32, fastest_dtype(device)):
            pairs = _step_pairs(device, precision.dtype)
            yield _judge(f"training step, {precision.name}", precision, pairs, slack=_STEP_SLACK)
    if graphs and device.type == "cuda":
        yield _judge("CUDA graphs with GEMMs, replayed", FLOAT32, replay_pairs(device))


def _precisions(device: torch.device) -> list[Precision]:
    """Those that the device has. TF32 is left out for a user who has turned it off."""
    has_bfloat16 = device.type == "cpu" or uses_tensor_cores(device, torch.bfloat16)
    return [FLOAT32, *[TF32] * uses_tensor_cores(device, torch.float32), FLOAT16, *[BFLOAT16] * has_bfloat16]


def _judge(name: str, precision: Precision, pairs: Pairs, slack: float = 0) -> Outcome:
    try:
        with _without_tf32() if precision is FLOAT32 else nullcontext():
            worst = max(_error(actual.detach().cpu(), expected.detach().cpu()) for actual, expected in pairs)
    except RuntimeError as error:
        return Outcome(name, False, str(error))
    return Outcome(name, worst <= precision.tolerance + slack, f"relative error {worst:.1e}" if worst else "identical")


@contextmanager
def _without_tf32() -> Iterator[None]:
    """From the widest setting down, so that one that only inherits is not touched, and still inherits afterwards."""
    backends = torch.backends
    with ExitStack() as stack:
        for flags in (backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul):  # type: ignore[attr-defined]
            stack.enter_context(changed(flags, fp32_precision="ieee"))
        yield


def _op_pairs(case: Case, device: torch.device, dtype: torch.dtype, layout: torch.memory_format) -> Pairs:
    expected = _run(case, reference, Inputs(CPU, dtype, torch.float64, layout))
    yield from zip(_run(case, ops, Inputs(device, dtype, dtype, layout)), expected, strict=True)


def _step_pairs(device: torch.device, dtype: torch.dtype) -> Pairs:
    """Against the CPU in float64."""
    inputs = Inputs(CPU, torch.float32, torch.float32, torch.contiguous_format)
    batch = inputs.normal(4, 3, SIDE, SIDE)
    targets = Targets(inputs.boxes(4, 6) / 5, inputs.integers(3, 4, 6), torch.tensor([6, 5, 0, 6]))
    expected = Miniature().double().step(batch.double(), targets, torch.float64)
    yield Miniature().to(device).step(batch.to(device), targets.to(device), dtype), expected


def replay_pairs(device: torch.device) -> Pairs:
    """Against the same calls with no graph: on new values, after other captures, and after another cache has gone."""
    inputs = Inputs(device, torch.float32, torch.float32, torch.contiguous_format)
    model = Miniature().to(device).eval().requires_grad_(False)
    graphs = GraphCache(device)
    for images in (2, 1, 3, 2, 1):
        batch = inputs.normal(images, 3, SIDE, SIDE)
        yield from zip(graphs(model, batch), model(batch), strict=True)
        GraphCache(device)(model, batch)


def _run(case: Case, namespace: ModuleType, inputs: Inputs) -> list[Tensor]:
    result = case(namespace, inputs)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    if inputs.leaves:
        outputs += torch.autograd.grad(outputs[0], inputs.leaves, inputs.normal(*outputs[0].shape).to(outputs[0].dtype))
    return outputs


def _error(actual: Tensor, expected: Tensor) -> float:
    """Infinite for a wrong shape, a wrong index or a NaN."""
    if actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    return float((actual.double() - expected).norm() / expected.norm())
