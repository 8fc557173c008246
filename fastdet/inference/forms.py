"""The forms that an optimized detector can take, and the trials by which a GPU picks one."""

import copy
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from fastdet.devices import changed, preferred_layout, uses_tensor_cores
from fastdet.inference.cuda_graph import GraphCache
from fastdet.inference.protocol import Network
from fastdet.nn import DilatedConvChain
from fastdet.nn.folding import fold
from fastdet.ops import ChainImplementation, triton

LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
_EXAMPLE_IMAGE = (480, 640)
_TIMED_CALLS = 9


@dataclass(frozen=True)
class Form:
    layout: str  # a key of LAYOUTS
    epilogue: Literal["fastdet", "cuDNN"] = "fastdet"  # what applies the bias, residual and ReLU, where either can
    chain: ChainImplementation | None = None  # None leaves any dilated chains as the model has them

    def __str__(self) -> str:
        return f"{self.layout}, {self.epilogue}'s epilogue" + (f", the {self.chain} chain" if self.chain else "")


@dataclass(frozen=True)
class Trial:
    """A form's time for one image, or why it has none."""

    form: Form
    milliseconds: float | None = None
    problem: str | None = None

    def __str__(self) -> str:
        return f"{self.form}: {self.problem or f'{self.milliseconds:.3f} ms'}"


def default_form(model: Network, dtype: torch.dtype) -> Form:
    layout = model.layout or preferred_layout(model.device, dtype)
    return Form(next(name for name, value in LAYOUTS.items() if value == layout))


def in_form(model: Network, dtype: torch.dtype, form: Form) -> Network:
    """A folded copy of `model`."""
    copied: Any = cast(nn.Module, copy.deepcopy(model)).eval().requires_grad_(False)
    copied.layout = LAYOUTS[form.layout]
    for chain in _chains(copied):
        chain.implementation = form.chain or chain.implementation
    fold(copied, dtype, copied.layout, fused_by_cudnn=form.epilogue == "cuDNN")
    return copied


def try_forms(model: Network, dtype: torch.dtype) -> list[Trial]:
    """Times each layout with each epilogue, and then the fastest of those with the chain's other kernel."""
    size = model.padded_size(*model.input_size(*_EXAMPLE_IMAGE))
    batch = torch.rand(1, 3, *size, device="cpu", generator=torch.Generator().manual_seed(0)).to(model.device)
    chains = _chain_choices(model, dtype)
    forms = [Form(*pair, chains[0]) for pair in itertools.product(LAYOUTS, ("fastdet", "cuDNN"))]  # type: ignore[arg-type]
    # cuDNN keeps the first algorithm that it uses for a shape, so the search covers the checks too.
    with changed(torch.backends.cudnn, benchmark=True):
        plain = replace(default_form(model, model.dtype), chain=chains[0])
        wanted = _levels(in_form(model, model.dtype, plain), batch)
        trials = [_try(model, dtype, form, batch, wanted) for form in forms]
        if best := fastest(trials):
            trials += [_try(model, dtype, replace(best, chain=chain), batch, wanted) for chain in chains[1:]]
    return trials


def fastest(trials: list[Trial]) -> Form | None:
    timed = {trial.form: trial.milliseconds for trial in trials if trial.milliseconds is not None}
    return min(timed, key=timed.__getitem__, default=None)


def _try(model: Network, dtype: torch.dtype, form: Form, batch: Tensor, wanted: list[Tensor]) -> Trial:
    try:
        candidate = in_form(model, dtype, form)
        pairs = zip(_levels(candidate, batch), wanted, strict=True)
        error = float(torch.stack([(x - exact).norm() / exact.norm().clamp(min=1e-30) for x, exact in pairs]).max())
        if not error <= _tolerance(model, dtype):
            return Trial(form, problem=f"its maps differ from the model's by {error:.2g}")
        return Trial(form, _milliseconds(candidate, batch))
    except Exception as failure:  # cuDNN has no fused kernel for some shapes, and Triton has errors of its own
        return Trial(form, problem=f"{type(failure).__name__}: {failure}".partition("\n")[0])


def _tolerance(model: Network, dtype: torch.dtype) -> float:
    """Of a map's relative error. Hundreds of layers that round to half precision or TF32 stay well within it."""
    if torch.bfloat16 in (dtype, model.dtype):
        return 0.15
    return 0.02 if torch.float16 in (dtype, model.dtype) or uses_tensor_cores(model.device, dtype) else 1e-3


def _levels(model: Network, batch: Tensor) -> list[Tensor]:
    """What the heads read. Past them, rounding may pick other boxes, which would prove nothing."""
    return [level.float() for level in model.levels(batch)]


def _milliseconds(model: Network, batch: Tensor) -> float:
    graphs = GraphCache(model, model.device)
    with torch.cuda.device(model.device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_CALLS + 1)]
        for event in events:  # the first call captures
            graphs(batch)
            event.record()
        events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def _chain_choices(model: Network, dtype: torch.dtype) -> list[ChainImplementation | None]:
    """The kernels that the model's chains may use, unless it has none or its owner has chosen."""
    if {chain.implementation for chain in _chains(model)} != {"auto"}:
        return [None]
    return ["native"] if triton.obstacle(model.device, dtype) else ["native", "triton"]


def _chains(model: Network) -> Iterator[DilatedConvChain]:
    return (layer for layer in model.modules() if isinstance(layer, DilatedConvChain))
