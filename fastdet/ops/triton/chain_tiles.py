"""What the dilated chain's kernels share. csrc/dilated_chain/dilated_chain.h describes `table` and `parameters`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.triton import allows_tf32

MULTIPROCESSORS = 132  # an H100's. Grids depend on shapes alone, so that every GPU adds in the same order
_OPERANDS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def runs_of(map: Tensor) -> tuple[int, int]:
    """A dense map as runs of evenly spaced pixels: how many, and how long. Only NCHW needs more than one."""
    images, _, height, width = map.shape
    return (images, height * width) if map.is_contiguous() else (1, images * height * width)


def constants(
    input: Tensor, table: Tensor, growth: int, bottleneck: int, layers: int, dtype: torch.dtype
) -> dict[str, Any]:
    """The kernels' compile-time arguments. Knowing the widths lets the compiler prove 16-byte alignment."""
    return {
        "CHANNELS": input.shape[1],
        "GROWTH": growth,
        "BOTTLENECK": bottleneck,
        "LAYERS": layers,
        "NORMED": table.shape[1],
        "CHANNELS_LAST": not input.is_contiguous(),
        "OPERAND": _OPERANDS[dtype],
        "PRECISION": "tf32" if allows_tf32() or dtype != torch.float32 else "tf32x3",
    }


@triton.jit
def pixels_of(tile, plane, TILE_PIXELS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile's run, and its pixels within that."""
    tiles_per_run = (plane + TILE_PIXELS - 1) // TILE_PIXELS
    return (tile // tiles_per_run).to(tl.int64), (tile % tiles_per_run) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)


@triton.jit
def map_offset(run, pixel, channel, plane, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr):  # type: ignore[no-untyped-def]
    return (run * plane + pixel) * CHANNELS + channel if CHANNELS_LAST else (run * CHANNELS + channel) * plane + pixel


@triton.jit
def layer_offsets(  # type: ignore[no-untyped-def]
    layer, CHANNELS: tl.constexpr, GROWTH: tl.constexpr, BOTTLENECK: tl.constexpr, NORMED: tl.constexpr
):
    """Where a layer's first norm starts in a row of norms, where its 1×1 weight starts, and that weight's width."""
    earlier_inputs = layer * CHANNELS + layer * (layer - 1) // 2 * GROWTH
    weight = 2 * NORMED + (earlier_inputs + layer * 9 * GROWTH) * BOTTLENECK
    return earlier_inputs + layer * BOTTLENECK, weight, CHANNELS + layer * GROWTH


@triton.jit
def load_norm(entry, real, NORMED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The mean, scale and shift at these entries of the table's first row."""
    return tl.load(entry, real, 0.0), tl.load(entry + NORMED, real, 0.0), tl.load(entry + 2 * NORMED, real, 0.0)


@triton.jit
def operand(x, OPERAND: tl.constexpr, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    """`x` rounded to the nearest value that a product takes. Tensor cores would truncate fp32 to TF32, which shrinks
    every product and so biases their sum."""
    x = x.to(OPERAND)
    if tl.float32 == OPERAND and PRECISION == "tf32":
        rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)  # a NaN's carry would reach its sign
    return x


@triton.jit
def relu(x):  # type: ignore[no-untyped-def]
    return tl.where(x < 0, 0.0, x)  # tl.maximum would drop a NaN
