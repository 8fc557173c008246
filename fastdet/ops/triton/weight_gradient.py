"""The gradient of a 1×1 convolution's weight in TF32, added in a fixed order.

cuDNN's may add with atomics, and torch's matmul has TF32 only by a global setting that is off by default.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.triton.chain_tiles import MULTIPROCESSORS, map_offset, pixels_of, runs_of

# Not tuned on a GPU. This tile compiles without spills for sm_80 and sm_90.
_TILE = {"TILE": 128, "TILE_PIXELS": 32, "num_warps": 8, "num_stages": 3}


@triton.jit(do_not_specialize=["runs"])
def weight_gradient_kernel(  # type: ignore[no-untyped-def]
    grad,
    input,
    partials,
    runs,
    plane,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TILE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
):
    """A program owns a tile of the weight over a share of the pixels."""
    output = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    share = tl.program_id(2)
    total = tl.zeros((TILE, TILE), tl.float32)
    for tile in range(share, runs * ((plane + TILE_PIXELS - 1) // TILE_PIXELS), tl.num_programs(2)):
        run, pixel = pixels_of(tl.cast(tile, tl.int32), plane, TILE_PIXELS)
        left = map_offset(run, pixel[None, :], output, plane, OUTPUTS, CHANNELS_LAST)
        right = map_offset(run, pixel[:, None], channel, plane, CHANNELS, CHANNELS_LAST)
        g = tl.load(grad + left, (output < OUTPUTS) & (pixel < plane)[None, :], 0.0)
        x = tl.load(input + right, (pixel < plane)[:, None] & (channel < CHANNELS), 0.0)
        total = tl.dot(g, x, total, input_precision="tf32")
    offset = (share.to(tl.int64) * OUTPUTS + output) * CHANNELS + channel
    tl.store(partials + offset, total, (output < OUTPUTS) & (channel < CHANNELS))


def weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """`[grad's channels, input's channels]` from two fp32 maps that are dense in the same layout."""
    outputs, channels = grad.shape[1], input.shape[1]
    like = input if grad.is_contiguous() else grad  # a map of one channel passes for either layout
    runs, plane = runs_of(like)
    tiles = triton.cdiv(outputs, _TILE["TILE"]), triton.cdiv(channels, _TILE["TILE"])
    shares = max(1, min(2 * MULTIPROCESSORS // (tiles[0] * tiles[1]), runs * plane // (8 * _TILE["TILE_PIXELS"])))
    partials = grad.new_empty(shares, outputs, channels)
    with torch.cuda.device_of(input):
        weight_gradient_kernel[(*tiles, shares)](
            grad, input, partials, runs, plane, outputs, channels, not like.is_contiguous(), **_TILE
        )
    return partials.sum(0)
