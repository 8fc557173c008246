"""A half-precision, channels_last convolution for inference, with its bias, residual, ReLU and pool in one kernel.

It is an implicit GEMM: a program owns a tile of output pixels by filters, and sums over the window in a fixed order. In
channels_last, one row of a pixel's window is one contiguous run of memory. Walking those runs, rather than each tap's
channels, fills the tiles even where a layer has only 8 or 40 channels, which is where cuDNN leaves the most unused.

Sizes are run-time arguments, so a few compiled kernels serve every layer of every model.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    pixels: int
    filters: int
    depth: int  # of one step along a window's row
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.pixels}×{self.filters}×{self.depth}"


TILES = (
    Tile(128, 128, 64, 8, 3),
    Tile(128, 64, 64, 4, 3),
    Tile(64, 64, 64, 4, 4),
    Tile(64, 32, 128, 4, 4),
    Tile(128, 32, 32, 4, 4),
    Tile(128, 64, 32, 4, 3),
)
_SIZES = ["count", "height", "width", "packs", "out_height", "out_width", "rows", "columns", "filter_packs"]
_OPTIONS = ["side", "stride", "padding", "has_bias", "relu"]


@triton.jit
def _maximum(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=_SIZES + _OPTIONS)
def convolution_kernel(  # type: ignore[no-untyped-def]
    input,
    weight,
    bias,
    residual,
    output,
    count,
    height,
    width,
    packs,
    out_height,
    out_width,
    rows,
    columns,
    filter_packs,
    side,
    stride,
    padding,
    has_bias,
    relu,
    RESIDUAL: tl.constexpr,
    POOL: tl.constexpr,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """`output` has `count` pixels in maps of `rows` × `columns`, which are the convolution's unless it pools."""
    channels, filters = 8 * packs, 8 * filter_packs  # which proves to the compiler that accesses can be 16 bytes wide
    filter_tiles = tl.cdiv(filters, FILTERS)
    first = tl.program_id(0) // filter_tiles * PIXELS
    filter = tl.program_id(0) % filter_tiles * FILTERS + tl.arange(0, FILTERS)

    # Under POOL, the four pixels of a pooling window are neighbours in the tile.
    index = first + tl.arange(0, PIXELS)
    cell = index // 4 if POOL else index
    y, x = cell // columns % rows, cell % columns
    if POOL:
        y, x = 2 * y + index // 2 % 2, 2 * x + index % 2
    real = (cell < count) & (y < out_height) & (x < out_width)
    top, left = y * stride - padding, x * stride - padding
    corner = ((cell // (rows * columns) * height + top) * width + left) * channels

    # The part of each run that lies inside the map.
    run = side * channels
    begin = tl.maximum(-left, 0) * channels
    end = tl.where(real, tl.minimum(width - left, side), 0) * channels
    steps = tl.cdiv(run, DEPTH)
    total = tl.zeros((PIXELS, FILTERS), tl.float32)
    for step in range(side * steps):
        row = step // steps
        along = step % steps * DEPTH + tl.arange(0, DEPTH)
        inside = ((top + row >= 0) & (top + row < height))[:, None]
        inside &= (along[None, :] >= begin[:, None]) & (along[None, :] < end[:, None])
        values = tl.load(input + corner[:, None] + (row * width * channels + along)[None, :], inside, 0.0)
        taps = (filter[None, :] * side + row) * run + along[:, None]
        total = tl.dot(values, tl.load(weight + taps, (along[:, None] < run) & (filter[None, :] < filters), 0.0), total)

    if POOL:
        total = tl.where(real[:, None], total, float("-inf"))
        total = tl.reduce(tl.reshape(total, (PIXELS // 4, 4, FILTERS)), 1, _maximum)
        cell = first // 4 + tl.arange(0, PIXELS // 4)
    place, stored = cell[:, None] * filters + filter[None, :], (cell[:, None] < count) & (filter[None, :] < filters)
    total += tl.load(bias + filter, filter < filters * has_bias, 0.0).to(tl.float32)[None, :]
    if RESIDUAL:
        total += tl.load(residual + place, stored, 0.0).to(tl.float32)
    tl.store(output + place, _maximum(total, tl.where(relu != 0, 0.0, float("-inf"))), stored)


def tiles_for(input: Tensor, weight: Tensor, residual: Tensor | None) -> list[Tile]:
    """The tiles that are worth trying on these tensors. There are none if the kernel cannot take them."""
    filters, channels, side, _ = weight.shape
    maps = [input, weight] if residual is None else [input, weight, residual]
    fits = (
        input.dtype in (torch.float16, torch.bfloat16)
        and all(x.dtype == input.dtype and x.is_contiguous(memory_format=torch.channels_last) for x in maps)
        and channels % 8 == filters % 8 == 0
        and channels == input.shape[1]
        and side == weight.shape[3]
        and 0 < input.numel() // channels * max(channels, filters) < 2**30  # offsets are 32 bits wide
    )
    widest, deepest = (max(32, triton.next_power_of_2(size)) for size in (filters, side * channels))
    return [tile for tile in TILES if fits and tile.filters <= widest and tile.depth <= deepest]


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    stride: int,
    padding: int,
    relu: bool,
    pool: bool,
    ceil_mode: bool,
    tile: Tile,
) -> Tensor:
    """`conv_epilogue` of `conv2d`, for a `tile` from `tiles_for`. A `residual` has the output's shape."""
    (images, channels, height, width), (filters, _, side, _) = input.shape, weight.shape
    convolved = [(size + 2 * padding - side) // stride + 1 for size in (height, width)]
    rows, columns = ((size + ceil_mode) // 2 if pool else size for size in convolved)
    shape, count = (images, filters, rows, columns), images * rows * columns
    output = torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=torch.channels_last)
    programs = triton.cdiv(count * (4 if pool else 1), tile.pixels) * triton.cdiv(filters, tile.filters)
    with torch.cuda.device_of(input):
        convolution_kernel[programs,](
            *(input, weight, weight if bias is None else bias, output if residual is None else residual, output),
            *(count, height, width, channels // 8, *convolved, rows, columns, filters // 8),
            *(side, stride, padding, int(bias is not None), int(relu)),
            *(residual is not None, pool, tile.pixels, tile.filters, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return output
