"""The torch op behind `dilated_conv_chain`: fused kernels for the layers, and the library for the last convolution.

Besides the output, it returns what its backward needs: the table of folded norms, every bottleneck before its norm, and
the grown channels.
"""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops import triton
from fastdet.ops._library import define_in_python, layout_of
from fastdet.ops.dilated_chain import projection, steps
from fastdet.ops.dilated_chain.steps import PLAN, Plan

AUTO, NATIVE, TRITON = range(3)


def check(
    name: str, tensor: Tensor, shape: tuple[int | None, ...], like: Tensor, dtype: torch.dtype | None = None
) -> None:
    """Raises unless `tensor` is a float tensor of `shape`, where None is any size, on `like`'s device."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or dtype not in (None, tensor.dtype):
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"dilated_conv_chain: {name} must be a {dtype or 'floating-point'} tensor, got {got}")
    sizes = tensor.shape
    if sizes != shape and (
        len(sizes) != len(shape) or any(n is not None and n != m for n, m in zip(shape, sizes, strict=True))
    ):
        wanted = ", ".join("*" if n is None else str(n) for n in shape)
        raise ValueError(f"dilated_conv_chain: {name} must have shape [{wanted}], got {list(sizes)}")
    if tensor.device != like.device:
        raise ValueError(f"dilated_conv_chain: {name} must be on {like.device} like input, got {tensor.device}")


def _check_projection(input: Tensor, weight: Tensor, plan: Plan) -> None:
    check("input", input, (None,) * 4, input)
    if input.shape[1] == 0:
        raise ValueError(f"dilated_conv_chain: input must have channels, got shape {list(input.shape)}")
    check("weight", weight, (None, input.shape[1] + len(plan.dilations) * plan.growth, 1, 1), input)


def uses_triton(kernel: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the Triton kernels read the input, when convolutions run in `dtype`."""
    if kernel not in (AUTO, NATIVE, TRITON):
        raise ValueError(f"dilated_conv_chain: kernel must be 0, 1 or 2, got {kernel}")
    if kernel == AUTO:
        # Full fp32 costs tensor cores three passes, which leaves them little lead over the CUDA kernel.
        return (
            device.type == "cuda"
            and not triton.obstacle(device, dtype)
            and (dtype != torch.float32 or triton.allows_tf32())
        )
    if kernel == TRITON and (obstacle := triton.obstacle(device, dtype)):
        raise ValueError(f'dilated_conv_chain: implementation="triton" {obstacle}')
    return kernel == TRITON


def dense(input: Tensor) -> Tensor:
    return input.contiguous(memory_format=layout_of(input))


def run_layers(
    input: Tensor, parameters: Tensor, table: Tensor, kernel: int, dtype: torch.dtype, plan: Plan
) -> tuple[Tensor, Tensor, Tensor]:
    """The bottlenecks, the grown channels, and the latter padded and in `dtype` for the projection."""
    if uses_triton(kernel, input.device, dtype):
        from fastdet.ops.triton.dilated_chain import input_shares

        hidden = input_shares(input, table, parameters, plan.growth, plan.bottleneck, len(plan.dilations), dtype)
    else:
        hidden = torch.ops.fastdet._chain_shares(input, parameters, table, *plan)
    padded = steps.empty_padded(input, dtype, plan)
    return hidden, torch.ops.fastdet._chain_grow(input, parameters, table, hidden, padded, *plan), padded


def _forward(
    input: Tensor, parameters: Tensor, running: Tensor, weight: Tensor, bias: Tensor | None, kernel: int, *rest: Any
) -> tuple[Tensor, ...]:
    plan = Plan(*rest)
    _check_projection(input, weight, plan)
    if bias is not None:
        check("bias", bias, (weight.shape[0],), input, weight.dtype)
    if input.numel() == 0:
        return tuple(x.zero_() for x in _forward_outputs(input, parameters, running, weight, bias, kernel, *plan))
    input = dense(input)
    table = torch.ops.fastdet._chain_fold(input, parameters, running, *plan)
    hidden, grown, padded = run_layers(input, parameters, table, kernel, weight.dtype, plan)
    with torch.autocast(input.device.type, enabled=False):
        return projection.Projection.split(weight, bias, input.shape[1])(input, padded), table, hidden, grown


def _backward(
    grad: Tensor,
    input: Tensor,
    parameters: Tensor,
    weight: Tensor,
    table: Tensor,
    hidden: Tensor,
    grown: Tensor,
    kernel: int,
    *rest: Any,
) -> tuple[Tensor, ...]:
    plan = Plan(*rest)
    _check_projection(input, weight, plan)
    images, channels, height, width = input.shape
    check("grad", grad, (images, weight.shape[0], height, width), input, weight.dtype)
    if input.numel() == 0:
        return tuple(x.zero_() for x in _backward_outputs(grad, input, parameters, weight))
    layout = layout_of(input)
    input, grad = input.contiguous(memory_format=layout), grad.contiguous(memory_format=layout)
    on_triton = uses_triton(kernel, input.device, weight.dtype)
    tf32 = on_triton and weight.dtype == torch.float32 and triton.allows_tf32()
    with torch.autocast(input.device.type, enabled=False):
        grad_input, grad_grown = projection.input_gradients(grad, weight, channels)
        grad_input = grad_input.to(input.dtype).contiguous(memory_format=layout)
        grad_parameters = parameters.new_empty(parameters.shape)
        grad_hidden = torch.ops.fastdet._chain_grow_backward(
            input, parameters, table, hidden, grown, grad_grown.to(parameters.dtype), grad_parameters, *plan
        )
        gradients = grad_hidden, grad_input, grad_parameters
        if on_triton:
            from fastdet.ops.triton.dilated_chain_backward import input_shares_backward

            input_shares_backward(input, table, parameters, *gradients, plan.growth, plan.training[::2], weight.dtype)
        else:
            torch.ops.fastdet._chain_shares_backward(input, parameters, table, *gradients, *plan)
        return grad_input, grad_parameters, *projection.parameter_gradients(grad, input, grown, tf32)


def _forward_outputs(
    input: Tensor, parameters: Tensor, running: Tensor, weight: Tensor, bias: Tensor | None, kernel: int, *rest: Any
) -> tuple[Tensor, ...]:
    table = steps.empty_table(input, parameters, running, *rest)
    hidden = steps.empty_hidden(input, parameters, table, *rest)
    grown = steps.empty_grown(input, parameters, table, hidden, *rest)
    return _empty_map(input, weight.shape[0], weight.dtype), table, hidden, grown


def _backward_outputs(
    grad: Tensor, input: Tensor, parameters: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    return (
        _empty_map(input, input.shape[1], input.dtype),
        parameters.new_empty(parameters.shape),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape[0]),
    )


def _empty_map(input: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    shape = (input.shape[0], channels, *input.shape[2:])
    return torch.empty(shape, dtype=dtype, device=input.device, memory_format=layout_of(input))


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    input, parameters, _, weight, bias, ctx.kernel, *ctx.plan = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(input, parameters, weight, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, *unused: Tensor | None) -> tuple:
    if grad is None:
        return (None,) * (6 + len(ctx.plan))
    input, parameters, weight, bias = _chain_backward(grad, *ctx.saved_tensors, ctx.kernel, *ctx.plan)
    return input, parameters, None, weight, bias if ctx.has_bias else None, None, *[None] * len(ctx.plan)


chain = define_in_python(
    "dilated_conv_chain(Tensor input, Tensor parameters, Tensor running, Tensor weight, Tensor? bias, int kernel, "
    f"{PLAN}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
)
_chain_backward = define_in_python(
    "dilated_conv_chain_backward(Tensor grad, Tensor input, Tensor parameters, Tensor weight, Tensor table, "
    f"Tensor hidden, Tensor grown, int kernel, {PLAN}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
)
torch.library.register_fake("fastdet::dilated_conv_chain", _forward_outputs)
torch.library.register_fake("fastdet::dilated_conv_chain_backward", _backward_outputs)
chain.register_gradient(_gradients, _setup_context)
_chain_backward.refuse_gradient("dilated_conv_chain")
