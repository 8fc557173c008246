"""Upsample-concat and the dilated chain, at the size of AFE-SSD's largest map."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baselines import blocks
from fastdet import ops
from fastdet.nn import DilatedConvChain
from harness.case import COMPILED, LAYOUTS, Backward, Case, Setting, Work, compiled, size_in_bytes
from harness.checks import check_close
from harness.memory import MIB, saved_bytes
from harness.results import COPY, FLOOR, OURS
from harness.targets import Target
from harness.weights import vary_norms

CHANNELS, SIDE = 768, 38


def upsample_concat(setting: Setting, backward: bool) -> Work:
    batch = setting.scaled(8)
    maps = [setting.features(batch, 256, SIDE, SIDE), setting.features(batch, 512, 19, 19)]
    whole = setting.features(batch, CHANNELS, SIDE, SIDE)
    check = partial(check_close, tolerance=setting.tolerance)
    work = Work(setting, f"to {batch}×{CHANNELS}×{SIDE}×{SIDE}", check, size_in_bytes(*maps, whole))
    for layout, memory_format in LAYOUTS.items():
        inputs = [x.detach().to(memory_format=memory_format).requires_grad_(backward) for x in maps]
        for library, function in (
            (OURS, ops.upsample_concat),
            ("eager", blocks.upsample_concat),
            (COMPILED, compiled(blocks.upsample_concat)),
        ):
            forward = partial(function, inputs)
            work.add(library, Backward(forward, inputs, whole) if backward else forward, layout)
    if not backward:
        work.add(COPY, whole.clone)
    return work


def dilated_chain(setting: Setting, training: bool) -> Work:
    batch = setting.scaled(8)
    features = setting.features(batch, CHANNELS, SIDE, SIDE)
    grad = torch.randn_like(features)
    original = vary_norms(DilatedConvChain(CHANNELS)).to(setting.device, setting.dtype).train(training)
    multiply_adds = batch * SIDE * SIDE * sum(weight.numel() for weight in original.parameters() if weight.dim() == 4)
    work = Work(
        setting,
        f"{batch}×{CHANNELS}×{SIDE}×{SIDE}",
        # Rounding flips a few ReLUs, and each flip changes a gradient by a whole term.
        partial(check_close, tolerance=setting.tolerance + (0.005 if training else 0)),
        size_in_bytes(features) * (4 if training else 2),
        2 * multiply_adds * (3 if training else 1),
    )

    def add(
        library: str, layout: str, function: Callable[[DilatedConvChain, Tensor], Tensor], kernel: Any = ""
    ) -> None:
        chain = copy.deepcopy(original).to(memory_format=LAYOUTS[layout]).requires_grad_(training)
        chain.implementation = kernel or "auto"
        forward = partial(function, chain, inputs[layout])

        def step() -> tuple[Tensor, ...]:
            output = forward()
            return output, *torch.autograd.grad(output, [inputs[layout], *chain.parameters()], grads[layout])

        variant = f"{layout} {kernel}".strip()
        if training:
            work.add(
                library, step, variant, extra=lambda _: {"saved_mib": saved_bytes(forward, chain.parameters()) / MIB}
            )
        else:
            work.add(library, forward, variant)

    inputs = {
        name: features.detach().to(memory_format=memory_format).requires_grad_(training)
        for name, memory_format in LAYOUTS.items()
    }
    grads = {name: grad.to(memory_format=memory_format) for name, memory_format in LAYOUTS.items()}
    for layout in LAYOUTS:
        add(OURS, layout, DilatedConvChain.__call__)
        add("eager", layout, blocks.dilated_chain)
    add(COMPILED, "channels_last", compiled(blocks.dilated_chain))  # Inductor picks the inner layouts itself
    if setting.device.type == "cuda" and torch.cuda.get_device_capability(setting.device) >= (8, 0):
        for kernel in ("native", "triton"):
            add(OURS, "channels_last", DilatedConvChain.__call__, kernel)
    return work


WITHIN_A_COPY = Target(COPY, 1 / 1.2)

CASES = [
    Case(
        "upsample_concat",
        "Upsample-concat forward",
        partial(upsample_concat, backward=False),
        cpu=[Target("eager", 2, "NCHW", peer_variant="NCHW"), WITHIN_A_COPY],
        gpu=[Target(FLOOR, 0.8)],
    ),
    Case("upsample_concat_backward", "Upsample-concat backward", partial(upsample_concat, backward=True)),
    Case(
        "dilated_chain",
        "Dilated chain, inference",
        partial(dilated_chain, training=False),
        cpu=[Target("eager", 1.6, "channels_last")],
        gpu=[Target("eager", 2, "channels_last")],
    ),
    Case(
        "dilated_chain_training",
        "Dilated chain, training",
        partial(dilated_chain, training=True),
        cpu=[Target("eager", 1.4, "channels_last"), Target("eager", 2, "channels_last", measure="saved_mib")],
        gpu=[Target("eager", 2, "channels_last")],
    ),
]
