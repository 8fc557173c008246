"""The tensor-core kernels: interpreted, compiled for real GPUs, and run on one where there is one."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.ops.dilated_chain.chains import (
    LAYOUTS,
    assert_identical,
    assert_matches_reference,
    assert_near,
    random_chain,
    random_map,
    results,
)

triton = pytest.importorskip("triton")

MOST_TILES = 4  # of any kernel


def compare(device, dtypes):
    """Sizes past each tile, of up to 128 pixels, 128 channels and 64 outputs, and more than one share of the pixels."""
    for dtype in dtypes:
        for layout, training, channels, bottleneck, dilations, width in (
            ("nchw", True, 33, 48, (1, 2, 3), 3),
            ("channels_last", False, 129, 65, (2,), 13),
        ):
            chain = random_chain(channels, 5, bottleneck, dilations, training=training, device=device)
            chain.layers[-1].norm1.train(not training)
            if dtype != torch.float32:  # rounding would flip ReLUs, and each flip changes a gradient by a step
                for layer in chain.layers:
                    layer.norm2.bias.data.add_(8)
            input = random_map(2, channels, 10, width, layout=layout, dtype=dtype, device=device)
            native = results(chain, input)
            chain.implementation = "triton"
            with mock.patch.object(torch.ops.fastdet, "_chain_shares_backward", side_effect=AssertionError):
                actual = results(chain, input)
            assert not torch.equal(actual["output"], native["output"]), "the switch must reach the other kernel"
            for name in native:
                assert_near(actual[name], native[name].cpu().double(), 4 * max(torch.finfo(dtype).eps, 5e-6), name)
    chain = random_chain(33, 5, 8, (2,), device=device)
    chain.implementation = "triton"
    assert_matches_reference(chain, random_map(1, 33, 1, 1, device=device))
    input = random_map(2, 33, 4, 5, device=device)
    assert_identical(results(chain, input), results(chain, input))
    input[1, 32, 0, 0] = float("nan")
    spoilt = results(chain, input)
    assert spoilt["output"].isnan().any(1).sum() == 4  # the corner, and the three pixels whose taps reach it
    assert spoilt["layers.0.conv1.weight"].isnan().any()  # a gradient scaler must notice


def compare_in_tf32(device):
    """The projection's weight gradient has a kernel of its own then."""
    from fastdet.ops.triton import weight_gradient

    torch.backends.cudnn.allow_tf32 = True
    for layout, channels in (("nchw", 5), ("channels_last", 130)):
        chain = random_chain(channels, dilations=(1,), device=device)
        input = random_map(2, channels, 13, 20, layout=layout, device=device)
        native = results(chain, input)
        chain.implementation = "triton"
        with mock.patch.object(weight_gradient, "weight_gradient", wraps=weight_gradient.weight_gradient) as gradient:
            actual = results(chain, input)
        assert gradient.called
        for name in ("output", "project.weight", "project.bias"):
            assert_near(actual[name], native[name].cpu().double(), 4e-3, name)


def check_tf32_rounding(device):
    """TF32's step at 1 is 2⁻¹⁰. Truncation would take the first two values to 1."""
    from fastdet.ops.triton.weight_gradient import weight_gradient

    values = torch.tensor([1 + 3 * 2**-12, -1 - 3 * 2**-12, 1 + 2**-12, float("inf"), 0], device=device)
    values[4:].view(torch.int32).fill_(0x7FFFFFFF)  # the NaN that a GPU makes
    rounded = torch.tensor([1 + 2**-10, -1 - 2**-10, 1, float("inf"), float("nan")], device=device)
    map, one = values.view(1, 5, 1, 1), torch.ones(1, 1, 1, 1, device=device)
    for found in weight_gradient(map, one), weight_gradient(one, map):
        torch.testing.assert_close(found.flatten(), rounded, rtol=0, atol=0, equal_nan=True)


def with_tile(index):
    """Every tuned kernel runs this one of its tiles, counted round."""
    from fastdet.ops.triton.tuning import Tuned

    def launch(self, grid, *arguments, pixels, **constants):
        self.kernel[grid](*arguments, 0, **constants, **self.tiles[index % len(self.tiles)])

    return mock.patch.object(Tuned, "__call__", launch)


def compare_tiles(device, dtype, compare):
    chain = random_chain(136, dilations=(1,), device=device)
    chain.implementation = "triton"
    input = random_map(1, 136, 10, 13, layout="channels_last", dtype=dtype, device=device)
    tuned = results(chain, input)
    for index in range(MOST_TILES):
        with with_tile(index):
            compare(results(chain, input), tuned)


def assert_all_near(actual, expected):
    for name in expected:
        assert_near(actual[name], expected[name].double(), 1e-3, name)


def interpret():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    compare("cpu", [torch.float32, torch.float16])  # the interpreter has no working bfloat16 product
    compare_in_tf32("cpu")
    check_tf32_rounding("cpu")
    compare_tiles("cpu", torch.float32, assert_all_near)  # NumPy orders its sums by their shapes


def test_interpreted():
    # Triton reads the variable as it is imported.
    code = f"import {__name__} as test; test.interpret()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


needs_tensor_cores = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs sm_80 or newer"
)


@needs_tensor_cores
def test_on_a_gpu():
    compare("cuda", [torch.float32, torch.float16, torch.bfloat16])
    compare_in_tf32("cuda")
    check_tf32_rounding("cuda")


@needs_tensor_cores
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tile_gives_the_same_bits_on_a_gpu(dtype):
    torch.backends.cudnn.allow_tf32 = True
    compare_tiles("cuda", dtype, assert_identical)


def launches_of_a_training_step(tile, dtype, layout):
    """Each kernel with its arguments by name, at AFE-SSD's largest map."""
    from fastdet.ops.triton import allows_tf32, dilated_chain, dilated_chain_backward, weight_gradient

    with torch.device("meta"), with_tile(tile), mock.patch.object(triton.JITFunction, "run", autospec=True) as run:
        input = torch.empty(8, 768, 38, 38, dtype=dtype, memory_format=LAYOUTS[layout])
        table, parameters = torch.empty(5, 2484), torch.empty(132_840)
        hidden = dilated_chain.input_shares(input, table, parameters, 12, 48, 3, dtype)
        gradients = hidden, input, parameters
        dilated_chain_backward.input_shares_backward(input, table, parameters, *gradients, 12, [1, 1, 1], dtype)
        if dtype == torch.float32 and allows_tf32():
            weight_gradient.weight_gradient(input, input)
    for (kernel, *values), named in run.call_args_list:
        yield kernel, dict(zip(kernel.arg_names, values, strict=False)) | named


def compiled(kernel, arguments, architecture):
    from triton.backends.compiler import GPUTarget

    fixed = {parameter.name: arguments[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    mangle = triton.runtime.jit.mangle_type
    signature = {name: "constexpr" if name in fixed else mangle(arguments[name]) for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    options = {name: arguments[name] for name in arguments.keys() & {"num_warps", "num_stages"}}
    source = triton.compiler.ASTSource(kernel, signature, fixed, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


@pytest.mark.parametrize(
    ("architecture", "tile", "dtype", "layout", "precision"),
    [
        (80, 0, torch.float32, "channels_last", "tf32"),
        (90, 1, torch.bfloat16, "channels_last", "tf32"),
        (80, 2, torch.float16, "nchw", "tf32"),
        pytest.param(90, 3, torch.float32, "channels_last", "tf32", marks=pytest.mark.compiles),
        pytest.param(90, 0, torch.float32, "nchw", "tf32", marks=pytest.mark.compiles),
        pytest.param(90, 0, torch.float32, "nchw", "ieee", marks=pytest.mark.compiles),
    ],
)
def test_compiles_to_tensor_core_code_without_spills(architecture, tile, dtype, layout, precision, tmp_path):
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    launches = list(launches_of_a_training_step(tile, dtype, layout))
    assert len(launches) >= 4
    for source, arguments in launches if precision == "tf32" else launches[:1]:  # the backward spills in full fp32
        kernel = compiled(source, arguments, architecture)
        assert kernel.name == "finish_kernel" or re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"]), (
            kernel.name
        )
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
        assert kernel.metadata.shared <= 99 * 1024, kernel.name  # the least that a GPU from sm_80 on gives a block
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
        assert re.search(rb"STACK:(\d+)", usage)[1] == b"0", kernel.name
