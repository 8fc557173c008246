"""A chain for inference whose tensors are packed, folded and split once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.ops._library import define_in_python, has_kernels
from fastdet.ops.dilated_chain import function, op, steps
from fastdet.ops.dilated_chain.projection import Projection
from fastdet.ops.reference.dilated_chain import ChainLayer


class FrozenChain:
    """`dilated_conv_chain` with these arguments as they are now, and running statistics in every norm."""

    @torch.no_grad()
    def __init__(self, layers: Sequence[ChainLayer], weight: Tensor, bias: Tensor | None) -> None:
        self._channels = layers[0].weight1.shape[1]
        pixel = weight.new_empty(1, self._channels, 1, 1)  # never read
        function.check_arguments(pixel, layers, weight, bias)
        self._plan, self._parameters, running = function.pack(layers, weight.dtype)
        self._projection = Projection.split(weight, bias, self._channels)
        self._table = (
            torch.ops.fastdet._chain_fold(pixel, self._parameters, running, *self._plan) if has_kernels(pixel) else None
        )

    def serves(self, input: Tensor, implementation: str) -> bool:
        """Whether this is the plain call that was prepared for. `dilated_conv_chain` takes, or refuses, all others."""
        weight = self._projection.wide
        return (
            implementation in function.KERNELS
            and self._table is not None
            and (input.device, input.dtype, function.convolution_dtype(input)) == (weight.device, *[weight.dtype] * 2)
            and input.dim() == 4
            and input.shape[1] == self._channels
            and input.numel() > 0
            and not (torch.is_grad_enabled() or torch.onnx.is_in_onnx_export())
        )

    def __call__(self, input: Tensor, implementation: str) -> Tensor:
        input = op.dense(input)
        kernel = function.KERNELS.index(implementation)
        padded = _chain_layers(input, self._parameters, self._table, kernel, *self._plan)
        return self._projection(input, padded)


def _layers(input: Tensor, parameters: Tensor, table: Tensor, kernel: int, *rest: Any) -> Tensor:
    plan = steps.Plan(*rest)
    if any(plan.training):
        raise ValueError("dilated_conv_chain: a frozen chain cannot use batch statistics")
    op.check("input", input, (None,) * 4, input)
    normed, count = plan.sizes(input.shape[1])  # the Triton kernel checks nothing
    math = torch.promote_types(input.dtype, torch.float32)
    op.check("parameters", parameters, (count,), input, math)
    op.check("table", table, (steps.TABLE_ROWS, normed), input, math)
    return op.run_layers(op.dense(input), parameters, table, kernel, input.dtype, plan)[2]


def _layers_output(input: Tensor, parameters: Tensor, table: Tensor, kernel: int, *plan: Any) -> Tensor:
    return steps.empty_padded(input, input.dtype, steps.Plan(*plan))


_chain_layers = define_in_python(
    f"_chain_layers(Tensor input, Tensor parameters, Tensor table, int kernel, {steps.PLAN}) -> Tensor", _layers
)
torch.library.register_fake("fastdet::_chain_layers", _layers_output)
