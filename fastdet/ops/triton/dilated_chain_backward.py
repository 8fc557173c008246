"""The backward of the wide input's share of the bottlenecks, on tensor cores.

Products are cheap there and passes over the input are not, so the gradient at the norms is computed twice. The first
pass only reads, and sums the parameters' gradients. With those known, the second adds the input's whole gradient, the
path through the batch's statistics included, and rounds it once. Partial sums are added in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdet.ops.triton.chain_tiles import (
    MULTIPROCESSORS,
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

# Every size of this tile, and the number of warps, decides the order of some sum.
_SUMS = {"TILE_PIXELS": 32, "TILE_OUTPUTS": 64, "TILE_CHANNELS": 128, "num_warps": 8}
_FINISH_CHANNELS = 256


@triton.jit(do_not_specialize=["runs", "size_class"])
def sums_kernel(  # type: ignore[no-untyped-def]
    input,
    table,
    parameters,
    grad_hidden,
    partials,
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
    """A program owns channels by one group of outputs of one layer, over a share of the pixels. In `partials`
    `[shares, layers, rows, channels]` the weight's rows are followed by each group's sums of g and g × (x - mean)."""
    layer, group, share = tl.program_id(0) % LAYERS, tl.program_id(1), tl.program_id(2)
    channel = tl.program_id(0) // LAYERS * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    output = group * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    real = channel < CHANNELS
    real_weight = real[:, None] & (output < BOTTLENECK)
    norm, weight, width = layer_offsets(layer, CHANNELS, GROWTH, BOTTLENECK, NORMED)
    mean, scale, shift = load_norm(table + norm + channel, real, NORMED)
    w = operand(tl.load(parameters + weight + output * width + channel[:, None], real_weight, 0.0), OPERAND, PRECISION)

    grad_w = tl.zeros((TILE_CHANNELS, TILE_OUTPUTS), tl.float32)
    plain, centred = tl.zeros((TILE_CHANNELS,), tl.float32), tl.zeros((TILE_CHANNELS,), tl.float32)
    for tile in range(share, runs * ((plane + TILE_PIXELS - 1) // TILE_PIXELS), tl.num_programs(2)):
        run, pixel = pixels_of(tl.cast(tile, tl.int32), plane, TILE_PIXELS)
        offset = map_offset(run, pixel[None, :], channel[:, None], plane, CHANNELS, CHANNELS_LAST)
        x = tl.load(input + offset, real[:, None] & (pixel < plane)[None, :], 0.0).to(tl.float32) - mean[:, None]
        row = (layer * runs + run) * plane + pixel[:, None]
        inside = (pixel < plane)[:, None] & (output < BOTTLENECK)
        grad = operand(tl.load(grad_hidden + row * BOTTLENECK + output, inside, 0.0), OPERAND, PRECISION)
        normed = x * scale[:, None] + shift[:, None]
        passed = tl.where(normed <= 0, 0.0, tl.dot(w, tl.trans(grad), input_precision=PRECISION))
        plain += tl.sum(passed, 1)
        centred += tl.sum(passed * x, 1)
        grad_w = tl.dot(operand(relu(normed), OPERAND, PRECISION), grad, grad_w, input_precision=PRECISION)

    partials += (share * LAYERS + layer).to(tl.int64) * (BOTTLENECK + 2 * tl.num_programs(1)) * CHANNELS
    tl.store(partials + output * CHANNELS + channel[:, None], grad_w, real_weight)
    tl.store(partials + (BOTTLENECK + 2 * group) * CHANNELS + channel, plain, real)
    tl.store(partials + (BOTTLENECK + 2 * group + 1) * CHANNELS + channel, centred, real)


@triton.jit(do_not_specialize=["shares"])
def finish_kernel(  # type: ignore[no-untyped-def]
    partials,
    table,
    grad_parameters,
    shares,
    CHANNELS: tl.constexpr,
    GROWTH: tl.constexpr,
    BOTTLENECK: tl.constexpr,
    NORMED: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    """A program adds up one row of a layer's weight, or after those its norm's bias and its norm's weight."""
    row, layer = tl.program_id(1), tl.program_id(2)
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    real = channel < CHANNELS
    rows = BOTTLENECK + 2 * GROUPS
    partials += (layer * rows + row).to(tl.int64) * CHANNELS
    total = tl.zeros((TILE_CHANNELS,), tl.float32)
    for _ in range(shares):
        for group in tl.static_range(GROUPS):
            total += tl.load(partials + 2 * group * CHANNELS + channel, real & (row >= min(group, 1) * BOTTLENECK), 0.0)
        partials += tl.num_programs(2) * rows * CHANNELS

    norm, weight, width = layer_offsets(layer, CHANNELS, GROWTH, BOTTLENECK, NORMED)
    total *= tl.load(table + 3 * NORMED + norm + channel, real & (row > BOTTLENECK), 1.0)  # the inverse deviation
    first = tl.where(row < BOTTLENECK, weight + row * width, tl.where(row == BOTTLENECK, NORMED + norm, norm))
    tl.store(grad_parameters + first + channel, total, real)


@triton.jit(do_not_specialize=["runs", "size_class"])
def input_kernel(  # type: ignore[no-untyped-def]
    input,
    table,
    parameters,
    grad_hidden,
    grad_parameters,
    grad_input,
    runs,
    plane,
    per_pixel,
    size_class,
    BATCH_LAYERS: tl.constexpr,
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
    """A program owns a tile of the input over all layers. `BATCH_LAYERS` has a bit for each that uses the batch."""
    blocks = (CHANNELS + TILE_CHANNELS - 1) // TILE_CHANNELS
    run, pixel = pixels_of(tl.program_id(0) // blocks, plane, TILE_PIXELS)
    pixel = pixel[:, None]
    channel = tl.program_id(0) % blocks * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    real = channel < CHANNELS
    inside = (pixel < plane) & real[None, :]
    offset = map_offset(run, pixel, channel[None, :], plane, CHANNELS, CHANNELS_LAST)
    x = tl.load(input + offset, inside, 0.0).to(tl.float32)
    total = tl.load(grad_input + offset, inside, 0.0).to(tl.float32)

    for layer in tl.static_range(LAYERS):
        norm, weight, width = layer_offsets(layer, CHANNELS, GROWTH, BOTTLENECK, NORMED)
        rows = grad_hidden + ((layer * runs + run) * plane + pixel) * BOTTLENECK
        grad_active = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
        for first in range(0, BOTTLENECK, TILE_OUTPUTS):
            output = first + tl.arange(0, TILE_OUTPUTS)
            grad = tl.load(rows + output[None, :], (pixel < plane) & (output < BOTTLENECK)[None, :], 0.0)
            real_weight = (output < BOTTLENECK)[:, None] & real[None, :]
            w = tl.load(parameters + weight + output[:, None] * width + channel[None, :], real_weight, 0.0)
            grad, w = operand(grad, OPERAND, PRECISION), operand(w, OPERAND, PRECISION)
            grad_active = tl.dot(grad, w, grad_active, input_precision=PRECISION)
        mean, scale, shift = load_norm(table + norm + channel, real, NORMED)
        distance = x - mean[None, :]
        passed = tl.where(distance * scale[None, :] + shift[None, :] <= 0, 0.0, grad_active)
        if BATCH_LAYERS >> layer & 1:
            inverse_deviation = tl.load(table + 3 * NORMED + norm + channel, real, 0.0)
            slope = tl.load(grad_parameters + norm + channel, real, 0.0) * inverse_deviation * per_pixel
            level = tl.load(grad_parameters + NORMED + norm + channel, real, 0.0) * per_pixel
            passed -= distance * slope[None, :] + level[None, :]
        total += passed * scale[None, :]
    tl.store(grad_input + offset, total, inside)


sums = Tuned(sums_kernel, [{**_SUMS, "num_stages": stages} for stages in (2, 3)])

# The sums run over outputs, so that step is fixed.
input_gradient = Tuned(
    input_kernel,
    [
        {"TILE_PIXELS": pixels, "TILE_OUTPUTS": 16, "TILE_CHANNELS": channels, "num_warps": warps, "num_stages": 2}
        for pixels, channels, warps in [(64, 64, 8), (64, 32, 4), (32, 64, 4)]
    ],
    updates=["grad_input"],
)


def input_shares_backward(
    input: Tensor,
    table: Tensor,
    parameters: Tensor,
    grad_hidden: Tensor,
    grad_input: Tensor,
    grad_parameters: Tensor,
    growth: int,
    batch_layers: list[int],
    dtype: torch.dtype,
) -> None:
    """Adds to `grad_input`, which is dense like `input`, and writes the input's part of `grad_parameters`."""
    (layers, pixels, bottleneck), channels = grad_hidden.shape, input.shape[1]
    runs, plane = runs_of(input)
    table = table.contiguous()
    operands = input, table, parameters.contiguous(), grad_hidden
    fixed = constants(input, table, growth, bottleneck, layers, dtype)
    widths = {name: fixed[name] for name in ("CHANNELS", "GROWTH", "BOTTLENECK", "NORMED")}
    owners = triton.cdiv(channels, _SUMS["TILE_CHANNELS"]) * layers
    groups = triton.cdiv(bottleneck, _SUMS["TILE_OUTPUTS"])
    # Two programs for each multiprocessor, if that leaves each a few tiles to repay its partial sums.
    shares = max(1, min(2 * MULTIPROCESSORS // (owners * groups), pixels // (4 * _SUMS["TILE_PIXELS"])))
    partials = table.new_empty(shares, layers, bottleneck + 2 * groups, channels)
    bits = sum(1 << layer for layer, batch in enumerate(batch_layers) if batch)

    def grid(tile: dict[str, int]) -> tuple[int, ...]:
        return (runs * triton.cdiv(plane, tile["TILE_PIXELS"]) * triton.cdiv(channels, tile["TILE_CHANNELS"]),)

    sums(lambda _: (owners, groups, shares), *operands, partials, runs, plane, pixels=pixels, **fixed)
    with torch.cuda.device_of(input):
        finish_kernel[triton.cdiv(channels, _FINISH_CHANNELS), bottleneck + 2, layers](
            partials, table, grad_parameters, shares, **widths, GROUPS=groups, TILE_CHANNELS=_FINISH_CHANNELS
        )
    input_gradient(
        grid, *operands, grad_parameters, grad_input, runs, plane, 1 / pixels, pixels=pixels, BATCH_LAYERS=bits, **fixed
    )
