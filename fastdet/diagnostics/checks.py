"""Compares every op, forward and backward, with its reference on the CPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from fastdet import ops
from fastdet.diagnostics.cases import BOX_CASES, FEATURE_CASES, Case, Inputs
from fastdet.ops import reference

CPU = torch.device("cpu")
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
# Of the error's norm over the reference's. In half precision, rounding flips a few of the chain's ReLUs, and each flip
# changes the gradients by far more than one rounding.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-2}


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str


def check_ops(device: torch.device) -> Iterator[Outcome]:
    """One outcome for each op, and for each layout and precision of the ops that take feature maps."""
    for name, case in BOX_CASES.items():
        yield _compare(name, case, Inputs(device, torch.float32, torch.float32, torch.contiguous_format))
    for name, case in FEATURE_CASES.items():
        for dtype in TOLERANCES:
            for layout_name, layout in LAYOUTS.items():
                title = f"{name}, {str(dtype).removeprefix('torch.')}, {layout_name}"
                yield _compare(title, case, Inputs(device, dtype, dtype, layout))


def _compare(name: str, case: Case, inputs: Inputs) -> Outcome:
    expected = _run(case, reference, Inputs(CPU, inputs.stored, torch.float64, inputs.layout))
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            actual = _run(case, ops, inputs)
    except RuntimeError as error:
        return Outcome(name, False, str(error))
    worst = max(_error(*pair) for pair in zip(actual, expected, strict=True))
    return Outcome(name, worst <= TOLERANCES[inputs.stored], f"relative error {worst:.1e}" if worst else "identical")


def _run(case: Case, namespace: ModuleType, inputs: Inputs) -> list[Tensor]:
    result = case(namespace, inputs)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    if inputs.leaves:
        outputs += torch.autograd.grad(outputs[0], inputs.leaves, inputs.normal(*outputs[0].shape).to(outputs[0].dtype))
    return [output.detach().cpu() for output in outputs]


def _error(actual: Tensor, expected: Tensor) -> float:
    """Infinite for a wrong shape, a wrong index or a NaN."""
    if actual.shape != expected.shape or not actual.isfinite().all():
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    return float((actual.double() - expected).norm() / expected.norm())
