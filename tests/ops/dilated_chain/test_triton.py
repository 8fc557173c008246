"""The tensor-core kernel: interpreted, compiled for real cards, and run on one where there is one."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.ops.dilated_chain.chains import LAYOUTS, assert_matches_reference, assert_near, random_chain, random_map

triton = pytest.importorskip("triton")


def compare(device, dtypes):
    """Sizes past each tile: 128 pixels, 32 channels, 64 outputs."""
    for dtype in dtypes:
        for layout, training, bottleneck, dilations, width in (
            ("nchw", True, 48, (1, 2, 3), 3),
            ("channels_last", False, 65, (2,), 13),
        ):
            chain = random_chain(33, 5, bottleneck, dilations, training=training, device=device)
            input = random_map(2, 33, 10, width, layout=layout, dtype=dtype, device=device)
            native = chain(input)
            chain.implementation = "triton"
            actual = chain(input)
            assert not torch.equal(actual, native), "the switch must reach the other kernel"
            assert_near(actual, native.cpu().double(), 4 * max(torch.finfo(dtype).eps, 5e-6))
    assert_matches_reference(chain, random_map(1, 33, 1, 1, device=device))
    input[1, 32, 0, 0] = float("nan")
    assert chain(input).isnan().any(1).sum() == 4  # the corner, and the three pixels whose taps reach it


def test_interpreted():
    # Triton reads the variable as it is imported. Its interpreter has no working bfloat16 product.
    code = f"import torch, {__name__} as test; test.compare('cpu', [torch.float32, torch.float16])"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs sm_80 or newer"
)
def test_on_a_gpu():
    compare("cuda", [torch.float32, torch.float16, torch.bfloat16])


@pytest.mark.parametrize(
    ("architecture", "dtype", "layout", "precision"),
    [
        (80, torch.float16, "nchw", "tf32"),
        (80, torch.float32, "channels_last", "tf32"),
        (90, torch.bfloat16, "channels_last", "tf32"),
        (90, torch.float32, "nchw", "ieee"),
    ],
)
def test_compiles_to_tensor_core_code_without_spills(architecture, dtype, layout, precision, tmp_path):
    from triton.backends.compiler import GPUTarget

    from fastdet.ops.triton import dilated_chain as module

    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    input = torch.empty(8, 768, 38, 38, device="meta", memory_format=LAYOUTS[layout])
    constants = module.constants(input, torch.empty(5, 2484), 12, 48, 3, dtype)
    signature = {"input": f"*{constants['OPERAND']}", **dict.fromkeys(("table", "parameters", "hidden"), "*fp32")}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    signature |= {"images": "i32", "plane": "i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(module.shares_kernel, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=module.OPTIONS)

    assert ("wgmma.mma_async" if architecture == 90 else "mma.sync") in kernel.asm["ptx"]
    assert kernel.metadata.shared <= 99 * 1024  # the least that a card from sm_80 on gives a block
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
    assert re.search(rb"STACK:(\d+)", usage)[1] == b"0"
