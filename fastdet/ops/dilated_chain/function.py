"""The public function: it checks the layers, packs their tensors for the op, and updates the running statistics."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from fastdet.ops._library import has_kernels
from fastdet.ops.dilated_chain.op import chain, check
from fastdet.ops.dilated_chain.steps import MEAN_ROW, VARIANCE_ROW, Plan
from fastdet.ops.private_torch import lerp_all_
from fastdet.ops.reference import dilated_chain as reference
from fastdet.ops.reference.dilated_chain import ChainLayer, ChainNorm

ChainImplementation = Literal["auto", "native", "triton", "reference"]
_IMPLEMENTATIONS = get_args(ChainImplementation)
KERNELS = _IMPLEMENTATIONS[:3]  # in the order of the op's AUTO, NATIVE and TRITON
PACKED_ORDER = (2, 3, 0, 1)  # of a 3×3 weight's dimensions, as the kernels read it


def dilated_conv_chain(
    input: Tensor,
    layers: Sequence[ChainLayer],
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    implementation: ChainImplementation = "auto",
) -> Tensor:
    """Runs `layers` over `input`, each appending its channels, and then a 1×1 convolution over them all.

    Args:
        input: `[B, C, H, W]`, float, with any strides.
        layers: One or more, with the same growth and bottleneck. Layer i reads `C + i × growth` channels.
        weight: `[outputs, C + len(layers) × growth, 1, 1]`, of the last convolution.
        bias: `[outputs]`.
        implementation: `"native"` for the C++ or CUDA kernels, `"triton"` to read the input on tensor cores,
            `"reference"` for standard torch ops, or `"auto"`, which takes Triton where it can run and torch's own
            convolutions would use tensor cores.

    Returns:
        `[B, outputs, H, W]` in `input`'s layout (NCHW or channels_last), and in its dtype or that of autocast.
    """
    if implementation not in _IMPLEMENTATIONS:
        raise ValueError(
            f"dilated_conv_chain: implementation must be one of {_IMPLEMENTATIONS}, got {implementation!r}"
        )
    check_arguments(input, layers, weight, bias)
    exporting = implementation == "auto" and torch.onnx.is_in_onnx_export()
    if implementation == "reference" or exporting or not has_kernels(input):
        return reference.dilated_conv_chain(input, layers, weight, bias)

    plan, parameters, running = pack(layers, input.dtype)
    dtype = convolution_dtype(input)
    output, table, _, _ = chain(
        input,
        parameters,
        running,
        weight.to(dtype),
        None if bias is None else bias.to(dtype),
        KERNELS.index(implementation),
        *plan,
    )
    if input.numel() > 0:
        _update_running(_norms_of(layers), table)
    return output


def convolution_dtype(input: Tensor) -> torch.dtype:
    """What a convolution of `input` would run in. The norms read `input` unrounded, as they do unfused."""
    device = input.device.type
    autocast = not input.is_meta and torch.is_autocast_enabled(device) and input.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocast else input.dtype


def _norms_of(layers: Sequence[ChainLayer]) -> list[ChainNorm]:
    return [norm for layer in layers for norm in (layer.norm1, layer.norm2)]


def pack(layers: Sequence[ChainLayer], dtype: torch.dtype) -> tuple[Plan, Tensor, Tensor]:
    """The plan, parameters and running statistics that the ops take with an input of `dtype`."""
    norms = _norms_of(layers)
    growth, bottleneck = layers[0].weight2.shape[:2]
    dilations = [layer.dilation for layer in layers]
    plan = Plan(growth, bottleneck, dilations, [int(norm.training) for norm in norms], [norm.eps for norm in norms])
    math = torch.promote_types(dtype, torch.float32)
    return plan, _pack_parameters(layers, norms).to(math), _pack_running(norms).to(math)


def _pack_parameters(layers: Sequence[ChainLayer], norms: list[ChainNorm]) -> Tensor:
    weights = [w.flatten() for layer in layers for w in (layer.weight1, layer.weight2.permute(PACKED_ORDER))]
    return torch.cat([norm.weight for norm in norms] + [norm.bias for norm in norms] + weights)


def _pack_running(norms: list[ChainNorm]) -> Tensor:
    """A norm without running statistics uses the batch's, so its weight only holds their place."""
    means = [norm.weight if norm.running_mean is None else norm.running_mean for norm in norms]
    variances = [norm.weight if norm.running_var is None else norm.running_var for norm in norms]
    return torch.cat(means + variances).detach()


def _update_running(norms: list[ChainNorm], table: Tensor) -> None:
    if not any(norm.training for norm in norms):
        return
    sizes = [norm.weight.shape[0] for norm in norms]
    averages, batch, momenta = [], [], []
    for norm, mean, variance in zip(norms, table[MEAN_ROW].split(sizes), table[VARIANCE_ROW].split(sizes), strict=True):
        if norm.training and norm.running_mean is not None and norm.running_var is not None:
            averages += [norm.running_mean, norm.running_var]
            batch += [mean.to(norm.running_mean.dtype), variance.to(norm.running_var.dtype)]
            momenta += [norm.momentum] * 2
    if averages:
        lerp_all_(averages, batch, momenta)


def check_arguments(input: Tensor, layers: Sequence[ChainLayer], weight: Tensor, bias: Tensor | None) -> None:
    if len(layers) == 0:
        raise ValueError("dilated_conv_chain: layers must hold at least one layer")
    check("layers[0].weight1", layers[0].weight1, (None, None, 1, 1), layers[0].weight1)
    bottleneck, channels = layers[0].weight1.shape[:2]
    check("input", input, (None, channels, None, None), input)
    check("layers[0].weight2", layers[0].weight2, (None, bottleneck, 3, 3), input)
    growth = layers[0].weight2.shape[0]
    for index, layer in enumerate(layers):
        name = f"layers[{index}]"
        _check_norm(f"{name}.norm1", layer.norm1, channels, input)
        check(f"{name}.weight1", layer.weight1, (bottleneck, channels, 1, 1), input)
        _check_norm(f"{name}.norm2", layer.norm2, bottleneck, input)
        check(f"{name}.weight2", layer.weight2, (growth, bottleneck, 3, 3), input)
        if layer.dilation < 1:
            raise ValueError(f"dilated_conv_chain: {name}.dilation must be positive, got {layer.dilation}")
        channels += growth
    check("weight", weight, (None, channels, 1, 1), input)
    if bias is not None:
        check("bias", bias, (weight.shape[0],), input)


def _check_norm(name: str, norm: ChainNorm, channels: int, input: Tensor) -> None:
    untracked = norm.training and norm.running_mean is None and norm.running_var is None
    for field in ("weight", "bias") if untracked else ("weight", "bias", "running_mean", "running_var"):
        check(f"{name}.{field}", getattr(norm, field), (channels,), input)
