"""The 3×3 convolution that dominates every detector's time on a CPU, by Winograd's algorithm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops import _native, reference
from fastdet.ops._library import library
from fastdet.ops._op import Op

_PANEL = 16  # kPanel in csrc/conv3x3/conv3x3.h
# With fewer pixels in the batch, preparing the weights costs more than the algorithm saves.
_MIN_PIXELS_PACKED = 64
_MIN_PIXELS = 256
# F.conv2d is twice as fast at 8 channels on AVX-512, where they fill half a vector. On maps of 1×1 it is up to 12
# times as fast, and on 2×2 a little faster, as most of each 4×4 tile is wasted.
_MIN_CHANNELS = 16
_MIN_SIDE = 3

_WINOGRAD = "winograd(Tensor input, Tensor weight, Tensor packed, Tensor? bias, bool relu, bool verify=False) -> Tensor"
_WEIGHT_BACKWARD = "winograd_weight_backward(Tensor grad, Tensor input) -> Tensor"
library.define(_WINOGRAD)
library.define(_WEIGHT_BACKWARD)
winograd, _weight_backward = Op(_WINOGRAD), Op(_WEIGHT_BACKWARD)


def conv3x3(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False, packed: Tensor | None = None
) -> Tensor:
    """A 3×3 convolution at stride 1 and padding 1, and a ReLU if asked.

    fp32 maps on an AVX2 or AVX-512 processor take fastdet's kernel. The rest (GPUs, other dtypes, tiny maps, under 16
    channels, export) take `F.conv2d`.

    Args:
        input: `[B, C, H, W]`, float, with any strides. channels_last saves a copy.
        weight: `[K, C, 3, 3]`.
        bias: `[K]`.
        relu: Applies a ReLU to the result.
        packed: `pack_conv3x3(weight)`, which saves reordering constant weights on each call. The kernel refuses one
            that does not hold `weight`'s values.

    Returns:
        `[B, K, H, W]` in the dtype that `F.conv2d` gives. From fastdet's kernel it is channels_last.
    """
    if weight.dim() != 4 or weight.shape[2:] != (3, 3):
        raise RuntimeError(f"conv3x3: weight must have shape [*, *, 3, 3], got {list(weight.shape)}")
    if not kernel_pays(input, weight, is_packed=packed is not None):
        return reference.conv3x3(input, weight, bias, relu=relu)
    return winograd(input, weight, pack_conv3x3(weight) if packed is None else packed, bias, relu, packed is not None)


def pack_conv3x3(weight: Tensor) -> Tensor:
    """Copies `weight`, `[K, C, 3, 3]`, into the order in which the kernel of `conv3x3` reads it.

    Returns:
        `[⌈K / 16⌉, C, 9, 16]` in the same dtype. It does not follow later changes to `weight`.
    """
    weight = weight.detach()
    if spare := -weight.shape[0] % _PANEL:
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare))
    return weight.unflatten(0, (-1, _PANEL)).permute(0, 2, 3, 4, 1).contiguous().flatten(2, 3)


def suits_kernel(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and _native.instruction_set != "portable"
        and min(weight.shape[:2]) >= _MIN_CHANNELS
    )


def kernel_pays(input: Tensor, weight: Tensor, is_packed: bool) -> bool:
    return (
        suits_kernel(weight)
        and input.is_cpu
        and input.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_exporting()
        and input.dim() == 4
        and input.shape[2] >= _MIN_SIDE
        and input.shape[3] >= _MIN_SIDE
        and input.numel() >= (_MIN_PIXELS_PACKED if is_packed else _MIN_PIXELS) * weight.shape[1]
    )


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


@torch.library.register_fake("fastdet::winograd")
def _fake(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _empty(input, input.shape[0], weight.shape[0], *input.shape[2:])


@torch.library.register_fake("fastdet::winograd_weight_backward")
def _fake_weight_backward(grad: Tensor, input: Tensor) -> Tensor:
    return _empty(input, grad.shape[1], input.shape[1], 3, 3)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _, _, relu, _ = inputs
    ctx.save_for_backward(input, weight, output if relu else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, rectified = ctx.saved_tensors
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
    grad = grad.contiguous(memory_format=torch.channels_last)
    grad_input = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_input = _convolve(grad, _mirrored(weight))
    if ctx.needs_input_grad[1]:
        grad_weight = _weight_backward(grad, input)
    if ctx.needs_input_grad[3]:
        grad_bias = grad.sum((0, 2, 3))
    return grad_input, grad_weight, None, grad_bias, None, None


def _save_both(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _second_backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad, input = ctx.saved_tensors
    return _convolve(input, weight), _convolve(grad, _mirrored(weight))


def _convolve(input: Tensor, weight: Tensor) -> Tensor:
    return winograd(input, weight, pack_conv3x3(weight), None, False, False)


def _mirrored(weight: Tensor) -> Tensor:
    return weight.flip(2, 3).transpose(0, 1)


winograd.register_gradient(_backward, _save)
_weight_backward.register_gradient(_second_backward, _save_both)
