"""Deformable attention, as Deformable DETR's decoder and encoder call it on an 800×1216 image."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet import ops
from harness.case import COMPILED, Backward, Case, Setting, Work, compiled, size_in_bytes
from harness.checks import check_close
from harness.results import OURS
from harness.targets import Target

HEIGHT, WIDTH, STRIDES, HEADS, CHANNELS, POINTS = 800, 1216, (8, 16, 32, 64), 8, 32, 4
DECODER, ENCODER = 300, 20_000  # queries
Shapes = Sequence[tuple[int, int]]


def formula(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """What transformers and mmcv compute without a kernel: a `grid_sample` for each level, then one weighted sum."""
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in shapes], 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    with torch.autocast(value.device.type, value.dtype, enabled=value.dtype != torch.float32):  # it samples in fp32
        samples = [
            F.grid_sample(pixels.unflatten(2, shape), grid, align_corners=False)
            for pixels, shape, grid in zip(levels, shapes, grids, strict=True)
        ]
    total = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1).flatten(2)[:, None]).sum(3)
    return total.view(len(value), HEADS * CHANNELS, -1).transpose(1, 2).contiguous()


def mmcv_kernel(value: Tensor, tables: tuple[Tensor, Tensor], locations: Tensor, weights: Tensor) -> Tensor:
    kernel = import_module("mmcv.ops.multi_scale_deform_attn").MultiScaleDeformableAttnFunction
    return kernel.apply(value, *tables, locations, weights, 64)


def deformops_kernel(value: Tensor, tables: tuple[Tensor, Tensor], locations: Tensor, weights: Tensor) -> Tensor:
    """On the back end that it picks itself, which is Triton. It takes weights in the dtype of `value`."""
    return import_module("deformops.registry").msda(value, *tables, locations, weights)


def sampling_locations(shapes: Shapes, queries: int, encoder: bool) -> Tensor:
    """An encoder's queries are the pixels, and look 2 pixels about them. A decoder's look over a box, anywhere."""
    offsets = torch.randn(1, queries, HEADS, len(shapes), POINTS, 2)
    if not encoder:
        return torch.rand(queries, 1, 1, 1, 2) + offsets * torch.rand(queries, 1, 1, 1, 2) / 10
    centres = [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in shape)) for shape in shapes]
    own = torch.cat(centres)[:queries, None, None, None]
    return (own + 2 * offsets / torch.tensor(shapes)[:, None]).flip(-1)


def attention(setting: Setting, queries: int, backward: bool) -> Work:
    zoom = math.sqrt(setting.scale)
    shapes = [(math.ceil(HEIGHT * zoom / stride), math.ceil(WIDTH * zoom / stride)) for stride in STRIDES]
    *firsts, pixels = itertools.accumulate((height * width for height, width in shapes), initial=0)
    encoder, queries = queries == ENCODER, setting.scaled(queries)
    value, grad = setting.features(1, pixels, HEADS, CHANNELS), setting.features(1, queries, HEADS * CHANNELS)
    locations = sampling_locations(shapes, queries, encoder).to(setting.device)
    weights = torch.randn_like(locations[..., 0]).flatten(3).softmax(3).view(locations.shape[:-1])
    inputs = [x.requires_grad_(backward) for x in (value, locations, weights)]

    size = f"{queries:,} queries, {pixels:,} pixels on {len(shapes)} levels, {HEADS}×{CHANNELS}, {POINTS} points"
    read = value.nbytes if encoder else 0  # a decoder reads only some of the pixels
    moved = read + size_in_bytes(locations, weights, grad, *(inputs if backward else []))
    work = Work(setting, size, partial(check_close, tolerance=setting.tolerance), moved)

    def add(library: str, function: Callable[..., Tensor], levels: object, weights: Tensor = weights) -> None:
        forward = partial(function, value, levels, locations, weights)
        work.add(library, Backward(forward, [value, locations, weights], grad) if backward else forward)

    add(OURS, ops.deformable_attention, shapes)
    add("eager", formula, shapes)
    add(COMPILED, compiled(formula), shapes)
    if setting.device.type == "cuda":  # neither has a CPU kernel
        tables = tuple(torch.tensor(table, device=setting.device) for table in (shapes, firsts))
        add("mmcv", mmcv_kernel, tables)
        add("deformops", deformops_kernel, tables, weights.detach().to(value.dtype).requires_grad_(backward))
    return work


CPU = [Target("eager", 3), Target("eager", 4, measure="peak_mib")]

CASES = [
    Case(
        f"deformable_attention_{part}{'_backward' * backward}",
        f"Deformable attention {'backward' if backward else 'forward'}, {part}",
        partial(attention, queries=queries, backward=backward),
        CPU,
        [Target("mmcv", 1 if backward else 1.5), Target("deformops", 1)],
    )
    for part, queries in (("decoder", DECODER), ("encoder", ENCODER))
    for backward in (False, True)
]
