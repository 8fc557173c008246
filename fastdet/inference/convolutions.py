"""The kernels that can run a folded convolution and what follows it on a GPU, and the choice among them by layer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.inference.checks import first_line, relative_error
from fastdet.inference.cuda_graph import GraphCache
from fastdet.nn.conv import Conv
from fastdet.ops import triton

PLAIN = "conv_epilogue"
_REPEATS = 8  # in a timed graph, so that launching it does not hide a kernel of a few microseconds

Kernels = dict[str, Callable[[], Tensor]]
Choices = dict[str, dict[int, str]]  # for each kind of layer, the fastest kernel at each number of input pixels


class ChosenKernels:
    """Runs each `Conv` with the kernel that was fastest for its kind, at the nearest size that was timed.

    While `tolerance` is set, a layer or size that is new is timed first. A kernel that fails, or whose result differs
    from the plain one's by more than that relative error, is passed over, and `problems` says why.
    """

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.tolerance: float | None = None
        self.problems: dict[str, str] = {}  # the first of each kernel

    def __call__(
        self, conv: Conv, input: Tensor, relu: bool, residuals: Sequence[Tensor], pool: nn.MaxPool2d | None
    ) -> Tensor:
        kernels, pixels = _kernels(conv, input, relu, residuals, pool), input[:, :1].numel()
        steps = ["residual"] * len(residuals) + ["ReLU"] * relu + ["pool"] * (pool is not None)
        kind = ", ".join([f"weights {[*conv.weight.shape]}, stride {conv.stride}, dilation {conv.dilation}", *steps])
        if self.tolerance is not None and len(kernels) > 1 and pixels not in self.choices.get(kind, {}):
            times = self._time(kernels, kind, input.device, self.tolerance)
            self.choices.setdefault(kind, {})[pixels] = min(times, key=times.__getitem__, default=PLAIN)
        sizes = self.choices.get(kind) or {1: PLAIN}
        nearest = min(sizes, key=lambda size: abs(math.log(size / max(pixels, 1))))
        return kernels.get(sizes[nearest], kernels[PLAIN])()

    def _time(self, kernels: Kernels, kind: str, device: torch.device, tolerance: float) -> dict[str, float]:
        """The milliseconds of each kernel that works."""
        wanted, times = kernels[PLAIN](), {}
        for name, kernel in kernels.items():
            try:
                if (error := relative_error([kernel()], [wanted])) <= tolerance:
                    times[name] = GraphCache(device).time(partial(_repeated, kernel))[1] / _REPEATS
                    continue
                problem = f"its result differs by {error:.2g}"
            except Exception as failure:  # cuDNN has no fused kernel for some layers, and Triton has errors of its own
                problem = first_line(failure)
            self.problems.setdefault(name, f"{name} was passed over for {kind}: {problem}")
        return times


def _kernels(conv: Conv, input: Tensor, relu: bool, residuals: Sequence[Tensor], pool: nn.MaxPool2d | None) -> Kernels:
    kernels: Kernels = {PLAIN: partial(conv._convolve_and_finish, input, None, relu, residuals, pool)}
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str) or input.numel() == 0:
        return kernels
    windows = zip(input.shape[2:], conv.padding, conv.dilation, conv.kernel_size, conv.stride, strict=True)
    size = [
        (side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for side, padding, dilation, taps, stride in windows
    ]
    if residuals and (len(residuals) > 1 or pool or residuals[0].shape != (len(input), len(conv.weight), *size)):
        return kernels
    residual = residuals[0] if residuals else None
    arguments: Any = conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
    if relu and pool is None and torch.backends.cudnn.enabled:
        kernels["cuDNN"] = (
            partial(torch.cudnn_convolution_relu, input, conv.weight, *arguments)
            if residual is None
            else partial(torch.cudnn_convolution_add_relu, input, conv.weight, residual, 1, *arguments)
        )
    (stride, across), (padding, beside) = conv.stride, conv.padding
    is_square = (stride, padding, conv.dilation) == (across, beside, (1, 1)) and 2 * padding < conv.kernel_size[0]
    if is_square and min(size) > bool(pool) and not triton.obstacle(input.device, input.dtype):
        from fastdet.ops.triton.convolution import convolve, tiles_for

        pooling = {"pool": pool is not None, "ceil_mode": pool is not None and pool.ceil_mode}
        run = partial(convolve, input, conv.weight, conv.bias, residual, stride=stride, padding=padding, relu=relu)
        kernels |= {f"Triton {x}": partial(run, **pooling, tile=x) for x in tiles_for(input, conv.weight, residual)}
    return kernels


def _repeated(kernel: Callable[[], Tensor]) -> list[Tensor]:
    for _ in range(_REPEATS):
        kernel()
    return []
