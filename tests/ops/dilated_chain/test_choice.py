"""Which kernels `implementation="auto"` takes, and why "triton" refuses."""

import subprocess
import sys
import sysconfig

import pytest
import torch

from fastdet.ops import triton as support
from fastdet.ops.dilated_chain import op

pytest.importorskip("triton")
GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def _an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(support, "obstacle", support.obstacle.__wrapped__)


@pytest.mark.parametrize(
    ("capability", "dtype", "precision", "expected"),
    [
        ((6, 1), torch.float16, "tf32", False),
        ((7, 5), torch.float16, "tf32", False),
        ((8, 0), torch.bfloat16, "ieee", True),
        ((9, 0), torch.float32, "tf32", True),
        ((9, 0), torch.float32, "ieee", False),
        ((9, 0), torch.float64, "tf32", False),
    ],
)
def test_auto_takes_triton_where_convolutions_use_tensor_cores(monkeypatch, capability, dtype, precision, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    assert op.uses_triton(op.AUTO, GPU, dtype) == expected
    assert not op.uses_triton(op.NATIVE, GPU, dtype)


def assert_left_out(reason):
    assert not op.uses_triton(op.AUTO, GPU, torch.float16)
    with pytest.raises(ValueError, match=reason):
        op.uses_triton(op.TRITON, GPU, torch.float16)


def test_without_a_c_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_left_out("needs a C compiler.*'gcc' or 'clang'")


def test_when_cc_names_no_program(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")  # Triton would not look further
    assert_left_out("needs a C compiler.*no-such-cc")


def test_without_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))
    assert_left_out("headers.*Python.h")


SETTINGS = """
import os
from torch import backends
from fastdet.ops.triton import allows_tf32

cudnn = backends.cudnn
assert allows_tf32()
for change, expected in [
    ("cudnn.allow_tf32 = False", False),
    ("cudnn.allow_tf32 = True", True),
    ("cudnn.conv.fp32_precision = 'ieee'", False),
    ("backends.fp32_precision = 'tf32'", False),
    ("cudnn.conv.fp32_precision = 'none'", True),
    ("cudnn.fp32_precision = 'ieee'", False),
    ("cudnn.conv.fp32_precision = 'tf32'", True),
    ("cudnn.enabled = False", False),
    ("backends.cuda.matmul.fp32_precision = 'tf32'", True),
    ("os.environ['NVIDIA_TF32_OVERRIDE'] = '0'", False),
]:
    exec(change)
    assert allows_tf32() == expected, change
"""


def test_tf32_follows_each_way_of_setting_it():
    # In a process of its own, since torch cannot put these settings back to their defaults.
    subprocess.run([sys.executable, "-c", SETTINGS], check=True)
