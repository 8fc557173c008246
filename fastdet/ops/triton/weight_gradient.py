"""The gradient of a 1×1 convolution's weight in TF32, added in a fixed order.

cuDNN's may add with atomics, and torch's matmul has TF32 only by a global setting that is off by default.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.triton.chain_tiles import MULTIPROCESSORS, map_offset, operand, pixels_of, runs_of
from fastdet.ops.triton.tuning import Tuned

_STEP = 32  # pixels. The sums run over them, so this and the split-K shares are the same for every tile
_LARGEST = 128  # side of a tile


@triton.jit(do_not_specialize=["runs", "size_class"])
def weight_gradient_kernel(  # type: ignore[no-untyped-def]
    grad,
    input,
    partials,
    runs,
    plane,
    size_class,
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
        total = tl.dot(operand(g, tl.float32, "tf32"), operand(x, tl.float32, "tf32"), total, input_precision="tf32")
    offset = (share.to(tl.int64) * OUTPUTS + output) * CHANNELS + channel
    tl.store(partials + offset, total, (output < OUTPUTS) & (channel < CHANNELS))


partial_sums = Tuned(
    weight_gradient_kernel,
    [
        {"TILE": side, "TILE_PIXELS": _STEP, "num_warps": warps, "num_stages": stages}
        for side, warps, stages in [(_LARGEST, 8, 3), (_LARGEST, 8, 2), (64, 4, 3)]
    ],
)


def weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    """`[grad's channels, input's channels]` from two fp32 maps that are dense in the same layout."""
    outputs, channels = grad.shape[1], input.shape[1]
    like = input if grad.is_contiguous() else grad  # a map of one channel passes for either layout
    runs, plane = runs_of(like)
    tiles = triton.cdiv(outputs, _LARGEST) * triton.cdiv(channels, _LARGEST)
    shares = max(1, min(2 * MULTIPROCESSORS // tiles, runs * plane // (8 * _STEP)))
    partials = grad.new_empty(shares, outputs, channels)

    def grid(tile: dict[str, int]) -> tuple[int, ...]:
        return triton.cdiv(outputs, tile["TILE"]), triton.cdiv(channels, tile["TILE"]), shares

    fixed = {"OUTPUTS": outputs, "CHANNELS": channels, "CHANNELS_LAST": not like.is_contiguous()}
    partial_sums(grid, grad, input, partials, runs, plane, pixels=runs * plane, **fixed)
    return partials.sum(0)
