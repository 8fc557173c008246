"""The fused convolution: interpreted, compiled for real GPUs, and run on one where there is one."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastdet.inference.convolutions import PLAIN, _kernels
from fastdet.nn.conv import Conv
from fastdet.ops import reference

triton = pytest.importorskip("triton")

# Channels, filters, the window's side, stride, padding, and what follows.
LAYERS = [
    (8, 64, 3, 1, 1, {"bias", "relu"}),
    (40, 40, 3, 1, 1, {"bias", "residual", "relu"}),
    (24, 136, 3, 2, 1, set()),
    (80, 16, 1, 1, 0, {"bias", "residual"}),
    (8, 8, 7, 2, 3, {"relu"}),
    (16, 72, 3, 1, 0, {"bias", "pool"}),
    (16, 24, 3, 1, 1, {"bias", "relu", "pool", "ceil_mode"}),
]


def runs(layer, device, dtype):
    """For each tile, the kernel's call and what it should return."""
    from fastdet.ops.triton.convolution import convolve, tiles_for

    def random_map(*shape):
        return torch.randn(shape).to(device, dtype).contiguous(memory_format=torch.channels_last)

    channels, filters, side, stride, padding, steps = layer
    input, weight = random_map(2, channels, 9, 11), random_map(filters, channels, side, side) / side / channels**0.5
    input[1, 3, 4, 4] = torch.nan
    bias = random_map(1, filters, 1, 1).flatten() if "bias" in steps else None
    convolved = F.conv2d(input.cpu().double(), weight.cpu().double(), None, stride, padding)
    residual = random_map(*convolved.shape) if "residual" in steps else None
    flags = {name: name in steps for name in ("relu", "pool", "ceil_mode")}
    exact_bias, exact_residual = (x if x is None else x.cpu().double() for x in (bias, residual))
    wanted = reference.conv_epilogue(convolved, exact_bias, residuals=[exact_residual] * ("residual" in steps), **flags)
    tiles = tiles_for(input, weight, residual)
    assert tiles
    for tile in tiles:
        yield convolve(input, weight, bias, residual, stride=stride, padding=padding, tile=tile, **flags), wanted


def compare(device, dtype):
    for layer in LAYERS:
        for found, wanted in runs(layer, device, dtype):
            assert found.is_contiguous(memory_format=torch.channels_last)
            assert_close(found.cpu().double(), wanted, atol=1e-4, rtol=torch.finfo(dtype).eps, equal_nan=True)


@torch.no_grad()
def compare_layers(device, dtype):
    """The Triton kernels that `optimize` would try for a layer, against that layer's plain kernel."""

    def placed(value):
        return value.to(device, dtype, memory_format=torch.channels_last)

    input, residual = placed(torch.randn(1, 8, 9, 11)), placed(torch.randn(1, 16, 9, 11))
    pools = torch.nn.MaxPool2d(2), torch.nn.MaxPool2d(2, ceil_mode=True)
    for stride, residuals, pool in [(2, [], None), (1, [residual], None), *((1, [], pool) for pool in pools)]:
        kernels = _kernels(placed(Conv(8, 16, 3, stride, padding=1)), input, True, residuals, pool)
        offered = [kernel for name, kernel in kernels.items() if name.startswith("Triton")]
        assert offered
        for kernel in offered:
            assert_close(kernel(), kernels[PLAIN](), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("check", ["compare", "compare_layers"])
def test_interpreted(check):
    # Triton reads the variable as it is imported. Its interpreter has no working bfloat16 product.
    code = f"import torch, {__name__} as test; torch.manual_seed(0); test.{check}('cpu', torch.float16)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs sm_80 or newer"
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_on_a_gpu(dtype):
    compare("cuda", dtype)


def test_tensors_that_it_cannot_take_get_no_tile():
    from fastdet.ops.triton.convolution import tiles_for

    def empty(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=torch.channels_last)

    input, weight = empty(1, 16, 5, 5), empty(8, 16, 3, 3)
    assert tiles_for(input, weight, None)
    for tensors in [
        (input.float(), weight.float(), None),
        (input.contiguous(), weight, None),
        (input, weight, empty(1, 8, 5, 5).contiguous()),
        (input, empty(12, 16, 3, 3), None),
        (input, empty(8, 8, 3, 3), None),
        (input, empty(8, 16, 1, 3), None),
        (empty(64, 16, 1024, 1024), weight, None),
    ]:
        assert not tiles_for(*tensors)


@pytest.mark.parametrize(("architecture", "layer"), [(80, LAYERS[-1]), (90, LAYERS[1])])
def test_compiles_to_tensor_core_code_with_wide_asynchronous_loads(architecture, layer):
    from tests.ops.dilated_chain.test_triton import compiled

    with mock.patch.object(triton.JITFunction, "run", autospec=True) as run:
        next(runs(layer, "cpu", torch.bfloat16))
    (source, *values), named = run.call_args
    kernel = compiled(source, dict(zip(source.arg_names, values, strict=True)) | named, architecture)
    assert re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"])
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global [^,]+, [^,]+, (\w+)", kernel.asm["ptx"])) == {"0x10"}
    assert not re.search(r"(ld|st)\.global\.b16", kernel.asm["ptx"])
    assert kernel.metadata.shared <= 99 * 1024  # the least that a GPU from sm_80 on gives a block
