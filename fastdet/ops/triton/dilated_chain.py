"""The wide input's share of every bottleneck of the dilated chain, on tensor cores.

A program owns one tile of pixels and one layer. It applies that layer's BN-ReLU in registers, between the load and the
product. Programs that share a tile are neighbours in the grid, so that the input leaves device memory once and the
other layers find it in L2. csrc/dilated_chain/dilated_chain.h describes `table` and `parameters`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.triton import allows_tf32

# Not tuned on a GPU. This tile compiles without spills for sm_80 and sm_90.
OPTIONS = {"num_warps": 8, "num_stages": 3}
_TILE = {"TILE_PIXELS": 128, "TILE_OUTPUTS": 64, "TILE_CHANNELS": 32}
_OPERANDS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@triton.jit
def shares_kernel(  # type: ignore[no-untyped-def]
    input,
    table,
    parameters,
    hidden,
    images,
    plane,
    CHANNELS: tl.constexpr,
    GROWTH: tl.constexpr,
    BOTTLENECK: tl.constexpr,
    LAYERS: tl.constexpr,
    NORMED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    layer = tl.program_id(0) % LAYERS
    tile = tl.program_id(0) // LAYERS
    tiles_per_image = tl.cdiv(plane, TILE_PIXELS)
    image = (tile // tiles_per_image).to(tl.int64)
    pixel = (tile % tiles_per_image).to(tl.int64) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)

    earlier_inputs = layer * CHANNELS + layer * (layer - 1) // 2 * GROWTH
    norm = table + earlier_inputs + layer * BOTTLENECK
    weight = parameters + 2 * NORMED + (earlier_inputs + layer * 9 * GROWTH) * BOTTLENECK
    weight += output[None, :] * (CHANNELS + layer * GROWTH)
    input += image * plane * CHANNELS

    total = tl.zeros((TILE_PIXELS, TILE_OUTPUTS), tl.float32)
    for first in range(0, CHANNELS, TILE_CHANNELS):
        channel = first + tl.arange(0, TILE_CHANNELS)
        real = channel < CHANNELS
        if CHANNELS_LAST:
            offset = pixel[:, None] * CHANNELS + channel[None, :]
        else:
            offset = pixel[:, None] + channel[None, :].to(tl.int64) * plane
        x = tl.load(input + offset, (pixel < plane)[:, None] & real[None, :], 0.0).to(tl.float32)
        mean = tl.load(norm + channel, real, 0.0)
        scale = tl.load(norm + NORMED + channel, real, 0.0)
        shift = tl.load(norm + 2 * NORMED + channel, real, 0.0)
        normed = (x - mean[None, :]) * scale[None, :] + shift[None, :]
        active = tl.where(normed < 0, 0.0, normed)  # tl.maximum would drop a NaN
        w = tl.load(weight + channel[:, None], real[:, None] & (output < BOTTLENECK)[None, :], 0.0)
        total = tl.dot(active.to(OPERAND), w.to(OPERAND), total, input_precision=PRECISION)

    row = (layer.to(tl.int64) * images + image) * plane + pixel
    inside = (pixel < plane)[:, None] & (output < BOTTLENECK)[None, :]
    tl.store(hidden + row[:, None] * BOTTLENECK + output[None, :], total, inside)


def constants(
    input: Tensor, table: Tensor, growth: int, bottleneck: int, layers: int, dtype: torch.dtype
) -> dict[str, Any]:
    """The kernel's compile-time arguments. Knowing the widths lets the compiler prove 16-byte alignment."""
    return {
        "CHANNELS": input.shape[1],
        "GROWTH": growth,
        "BOTTLENECK": bottleneck,
        "LAYERS": layers,
        "NORMED": table.shape[1],
        "CHANNELS_LAST": not input.is_contiguous(),
        "OPERAND": _OPERANDS[dtype],
        "PRECISION": "tf32" if allows_tf32() or dtype != torch.float32 else "tf32x3",
        **_TILE,
    }


def input_shares(
    input: Tensor, table: Tensor, parameters: Tensor, growth: int, bottleneck: int, layers: int, dtype: torch.dtype
) -> Tensor:
    """`[layers, pixels, bottleneck]` in fp32, from products in `dtype`. `input` is dense, NCHW or channels_last."""
    images, _, height, width = input.shape
    plane = height * width
    hidden = table.new_empty(layers, images * plane, bottleneck)
    grid = (images * triton.cdiv(plane, _TILE["TILE_PIXELS"]) * layers, triton.cdiv(bottleneck, _TILE["TILE_OUTPUTS"]))
    fixed = constants(input, table, growth, bottleneck, layers, dtype)
    with torch.cuda.device_of(input):
        shares_kernel[grid](input, table, parameters.contiguous(), hidden, images, plane, **fixed, **OPTIONS)
    return hidden
