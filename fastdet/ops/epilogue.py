"""A convolution's fused epilogue: all that follows it, in one pass over its output."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import require_one_device
from fastdet.ops._feature_maps import promoted
from fastdet.ops._library import define, has_kernels, layout_of
from fastdet.ops.reference.epilogue import FrozenNorm

_NO_POOL, _FLOOR, _CEIL = range(3)
_MAX_RESIDUALS = 4  # kMaxResiduals in csrc/epilogue/epilogue.h
_STEPS = "Tensor? bias, Tensor? weight, Tensor? mean, Tensor? variance, float eps, bool relu, int pool"

_epilogue = define(f"conv_epilogue(Tensor input, {_STEPS}, Tensor[] residuals) -> Tensor")
_epilogue_backward = define(
    f"conv_epilogue_backward(Tensor grad, Tensor? input, Tensor? output, {_STEPS}, bool wants_sum, bool wants_affine) "
    "-> (Tensor grad_input, Tensor grad_sum, Tensor grad_bias, Tensor grad_weight)"
)


def conv_epilogue(
    input: Tensor,
    bias: Tensor | None = None,
    *,
    norm: FrozenNorm | None = None,
    residuals: Sequence[Tensor] = (),
    relu: bool = False,
    pool: bool = False,
    ceil_mode: bool = False,
) -> Tensor:
    """Applies a bias or a frozen batch norm, then residuals, a ReLU and a 2×2 max-pool. Each is optional.

    Args:
        input: `[N, C, H, W]`, float: the output of a convolution that ran without its bias.
        bias: `[C]`. It may be fp32 when `input` is in half precision, and so may `norm`.
        norm: A frozen batch norm, in place of `bias`. Gradients reach its weight and bias.
        residuals: Any number of `[N, C, H / 2ᵏ, W / 2ᵏ]`. One with k > 0 is upsampled by repeating its pixels.
        relu: Applies a ReLU to the sum.
        pool: Applies a 2×2 max-pool, which halves the height and width.
        ceil_mode: Pools an odd last row or column alone. Without this it is dropped.

    Returns:
        `[N, C, H, W]`, or with `pool` `[N, C, H / 2, W / 2]`, in `input`'s layout (NCHW or channels_last) and in the
        dtype of its sum with the residuals.
    """
    if bias is not None and norm is not None:
        raise ValueError("conv_epilogue takes a bias or a norm: subtract the bias from norm.running_mean")
    if isinstance(residuals, Tensor):
        raise TypeError("residuals must be a sequence of tensors, got one tensor")
    if not has_kernels(input) or torch.onnx.is_in_onnx_export():
        return reference.conv_epilogue(
            input, bias, norm=norm, residuals=residuals, relu=relu, pool=pool, ceil_mode=ceil_mode
        )
    affine: tuple[Any, ...] = (bias, None, None, None, 0.0)
    if norm is not None:
        affine = (norm.bias, norm.weight, norm.running_mean, norm.running_var, norm.eps)
    input, *residuals = promoted([input, *residuals], "input and residuals")
    while len(residuals) > (0 if pool else _MAX_RESIDUALS):  # what one pass cannot take goes first
        input = _epilogue(input, *affine, False, _NO_POOL, residuals[:_MAX_RESIDUALS])
        affine, residuals = (None, None, None, None, 0.0), residuals[_MAX_RESIDUALS:]
    return _epilogue(input, *affine, relu, (_CEIL if ceil_mode else _FLOOR) if pool else _NO_POOL, residuals)


def _empty_map(like: Tensor, height: int, width: int) -> Tensor:
    shape = (*like.shape[:2], height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout_of(like))


@torch.library.register_fake("fastdet::conv_epilogue")
def _fake(input: Tensor, bias: Tensor | None, weight: Tensor | None, *rest: Any) -> Tensor:
    mean, variance, _, _, pool, residuals = rest
    named = {f"residuals[{index}]": residual for index, residual in enumerate(residuals)}
    require_one_device(input=input, bias=bias, weight=weight, mean=mean, variance=variance, **named)
    return _empty_map(input, *((side + (pool == _CEIL)) // 2 if pool else side for side in input.shape[2:]))


@torch.library.register_fake("fastdet::conv_epilogue_backward")
def _fake_backward(grad: Tensor, input: Tensor | None, output: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    _, weight, *_, wants_sum, wants_affine = rest
    like = next(x for x in (input, output, grad) if x is not None)
    math = torch.float64 if grad.dtype == torch.float64 else torch.float32
    return (
        _empty_map(like, *like.shape[2:]),
        _empty_map(like, *like.shape[2:]) if wants_sum else grad.new_empty(0),
        grad.new_empty(grad.shape[1] if wants_affine else 0, dtype=math),
        grad.new_empty(grad.shape[1] if wants_affine and weight is not None else 0, dtype=math),
    )


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    input, bias, weight, mean, variance, ctx.eps, ctx.relu, ctx.pool, residuals = inputs
    ctx.wants_affine = any(x is not None and x.requires_grad for x in (bias, weight))
    ctx.heights = [residual.shape[2] for residual in residuals]
    needs_input, needs_output = ctx.pool or (weight is not None and ctx.wants_affine), ctx.relu and not ctx.pool
    ctx.save_for_backward(
        input if needs_input else None, output if needs_output else None, bias, weight, mean, variance
    )


def _backward(ctx: Any, grad: Tensor) -> tuple:
    saved = ctx.saved_tensors
    bias, weight = saved[2:4]
    wanted = ctx.needs_input_grad[-1] if ctx.heights else []
    if weight is None and not ctx.relu and not ctx.pool:  # a plain sum passes its gradient on as it is
        grad_input, grad_sum = grad, grad
        grad_bias = grad_weight = grad.sum((0, 2, 3), dtype=bias.dtype) if ctx.wants_affine else None
    else:
        scaled = weight is not None and any(wanted)
        grad_input, grad_sum, grad_bias, grad_weight = _epilogue_backward(
            grad, *saved, ctx.eps, ctx.relu, ctx.pool, scaled, ctx.wants_affine
        )
        grad_sum = grad_sum if scaled else grad_input
    grads = [_summed_to(grad_sum, h) if needed else None for h, needed in zip(ctx.heights, wanted, strict=True)]
    grad_bias = grad_bias if ctx.wants_affine else None
    grad_weight = grad_weight if ctx.wants_affine and weight is not None else None
    return grad_input, grad_bias, grad_weight, *[None] * 5, grads


def _summed_to(grad: Tensor, height: int) -> Tensor:
    if height == grad.shape[2]:
        return grad
    factor = grad.shape[2] // height
    return grad[:, :, ::factor, ::factor] if grad.numel() == 0 else F.avg_pool2d(grad, factor, divisor_override=1)


_epilogue.register_gradient(_backward, _setup_context)
_epilogue_backward.refuse_gradient("conv_epilogue")
