"""The CPU's 3×3 convolution, and the pass that follows a convolution on any device."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from fastdet import ops
from harness.case import COMPILED, LAYOUTS, Backward, Case, Setting, Work, compiled, size_in_bytes
from harness.checks import check_close
from harness.results import FLOOR, OURS
from harness.targets import Target


def conv3x3(setting: Setting, channels: int, side: int) -> Work:
    shape = setting.scaled(2), channels, side, side
    features, bias = setting.features(*shape), setting.features(channels)
    weight = setting.features(channels, channels, 3, 3) / (3 * channels**0.5)
    check, flops = partial(check_close, tolerance=setting.tolerance), 18 * channels * features.numel()
    work = Work(setting, "×".join(map(str, shape)), check, size_in_bytes(features, features, weight), flops)
    for layout, memory_format in LAYOUTS.items():
        x, w = (tensor.contiguous(memory_format=memory_format) for tensor in (features, weight))
        work.add("eager", partial(ops.reference.conv3x3, x, w, bias, relu=True), layout)
        if layout == "channels_last":
            work.add(OURS, partial(ops.conv3x3, x, w, bias, relu=True, packed=ops.pack_conv3x3(w)))
    return work


def plain_residual(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor) -> Tensor:
    mean, variance = statistics
    return F.batch_norm(x, mean, variance, weight, bias).add_(residual).relu_()


def fused_residual(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor) -> Tensor:
    mean, variance = statistics
    return ops.conv_epilogue(x, norm=ops.FrozenNorm(mean, variance, weight, bias), residuals=[residual], relu=True)


def residual_epilogue(setting: Setting, backward: bool) -> Work:
    shape = setting.scaled(1), 256, 200, 336
    maps, norm = [setting.features(*shape) for _ in range(3)], [setting.features(256).abs() + 0.5 for _ in range(4)]
    check, moved = partial(check_close, tolerance=setting.tolerance), maps[0].nbytes * (5 if backward else 3)
    work = Work(setting, f"frozen norm, residual and ReLU on {'×'.join(map(str, shape))}", check, moved)
    implementations: dict[str, Callable[..., Tensor]] = {OURS: fused_residual, "eager": plain_residual}
    implementations[COMPILED] = compiled(plain_residual)
    for layout, memory_format in LAYOUTS.items():
        inputs = [x.to(memory_format=memory_format) for x in maps[:2]] + norm[:2]
        inputs = [x.detach().requires_grad_(backward) for x in inputs]
        for library, function in implementations.items():
            forward = partial(function, *inputs, *norm[2:])
            work.add(library, Backward(forward, inputs, maps[2]) if backward else forward, layout)
    return work


def pooled_epilogue(setting: Setting) -> Work:
    def plain(x: Tensor, bias: Tensor) -> Tensor:
        return F.max_pool2d(x, 2).add_(bias[:, None, None]).relu_()  # pooling first leaves the others less to do

    shape = setting.scaled(2), 64, 300, 300
    features, bias = setting.features(*shape), setting.features(64)
    check = partial(check_close, tolerance=setting.tolerance)
    work = Work(setting, f"bias, ReLU and pool on {'×'.join(map(str, shape))}", check, features.nbytes * 5 // 4)
    for layout, memory_format in LAYOUTS.items():
        x = features.to(memory_format=memory_format)
        work.add(OURS, partial(ops.conv_epilogue, x, bias, relu=True, pool=True), layout)
        work.add("eager", partial(plain, x, bias), layout)
        work.add(COMPILED, partial(compiled(plain), x, bias), layout)
    return work


NEAR_A_COPY = [Target(FLOOR, 0.85)]

CASES = [
    Case("conv3x3", "3×3 convolution, wide", partial(conv3x3, channels=256, side=75), cpu=[Target("eager", 1.5)]),
    Case(
        "conv3x3_narrow", "3×3 convolution, narrow", partial(conv3x3, channels=18, side=128), cpu=[Target("eager", 1)]
    ),
    Case("epilogue", "Epilogue forward", partial(residual_epilogue, backward=False), gpu=NEAR_A_COPY),
    Case("epilogue_backward", "Epilogue backward", partial(residual_epilogue, backward=True), gpu=NEAR_A_COPY),
    Case("epilogue_pool", "Epilogue with a pool", pooled_epilogue, gpu=NEAR_A_COPY),
]
