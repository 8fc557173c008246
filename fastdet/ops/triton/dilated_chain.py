"""The wide input's share of every bottleneck of the dilated chain, on tensor cores.

A program owns one tile of pixels and one layer. It applies that layer's BN-ReLU in registers, between the load and the
product. Programs that share a tile are neighbours in the grid, so that the input leaves device memory once and the
other layers find it in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.triton.chain_tiles import (
    constants,
    layer_offsets,
    load_norm,
    map_offset,
    operand,
    pixels_of,
    relu,
    runs_of,
)
from fastdet.ops.triton.tuning import Tuned


@triton.jit(do_not_specialize=["runs", "size_class"])
def shares_kernel(  # type: ignore[no-untyped-def]
    input,
    table,
    parameters,
    hidden,
    runs,
    plane,
    size_class,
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
    run, pixel = pixels_of(tl.program_id(0) // LAYERS, plane, TILE_PIXELS)
    pixel = pixel[:, None]
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    norm, weight, width = layer_offsets(layer, CHANNELS, GROWTH, BOTTLENECK, NORMED)

    total = tl.zeros((TILE_PIXELS, TILE_OUTPUTS), tl.float32)
    for first in range(0, CHANNELS, TILE_CHANNELS):
        channel = first + tl.arange(0, TILE_CHANNELS)
        real = channel < CHANNELS
        offset = map_offset(run, pixel, channel[None, :], plane, CHANNELS, CHANNELS_LAST)
        x = tl.load(input + offset, (pixel < plane) & real[None, :], 0.0).to(tl.float32)
        mean, scale, shift = load_norm(table + norm + channel, real, NORMED)
        active = relu((x - mean[None, :]) * scale[None, :] + shift[None, :])
        w = tl.load(parameters + weight + output * width + channel[:, None], real[:, None] & (output < BOTTLENECK), 0.0)
        active, w = operand(active, OPERAND, PRECISION), operand(w, OPERAND, PRECISION)
        total = tl.dot(active, w, total, input_precision=PRECISION)

    row = (layer * runs + run) * plane + pixel
    tl.store(hidden + row * BOTTLENECK + output, total, (pixel < plane) & (output < BOTTLENECK))


# The sums run over channels, so that step is fixed. The small tiles let one image fill a GPU.
shares = Tuned(
    shares_kernel,
    [
        {"TILE_PIXELS": pixels, "TILE_OUTPUTS": outputs, "TILE_CHANNELS": 64, "num_warps": warps, "num_stages": stages}
        for pixels, outputs, warps, stages in [(32, 64, 4, 3), (64, 16, 4, 4), (64, 64, 4, 3), (128, 64, 8, 2)]
    ],
)


def input_shares(
    input: Tensor, table: Tensor, parameters: Tensor, growth: int, bottleneck: int, layers: int, dtype: torch.dtype
) -> Tensor:
    """`[layers, pixels, bottleneck]` in fp32, from products in `dtype`. `input` is dense, NCHW or channels_last."""
    runs, plane = runs_of(input)
    hidden = table.new_empty(layers, runs * plane, bottleneck)

    def grid(tile: dict[str, int]) -> tuple[int, ...]:
        return runs * triton.cdiv(plane, tile["TILE_PIXELS"]) * layers, triton.cdiv(bottleneck, tile["TILE_OUTPUTS"])

    fixed = constants(input, table, growth, bottleneck, layers, dtype)
    shares(grid, input, table.contiguous(), parameters.contiguous(), hidden, runs, plane, pixels=runs * plane, **fixed)
    return hidden
