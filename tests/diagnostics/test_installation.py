import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fastdet.ops import _library, _native
from fastdet.ops.gpu_support import gpu_problem
from tools.cuda_plan import TORCH_CU126


def test_info_names_the_kernels_that_run():
    text = subprocess.check_output([sys.executable, "-m", "fastdet", "info"], text=True)
    assert f"runs the {_native.instruction_set} kernels" in text and torch.__version__ in text


@pytest.mark.parametrize(
    ("capability", "in_torch", "in_fastdet", "advice"),
    [
        ((6, 1), "sm_75 sm_90 compute_120", "sm_61", TORCH_CU126),
        ((12, 0), "sm_60 sm_90", "sm_90", "newest CUDA build"),
        ((6, 1), "sm_60 sm_90", "sm_75 sm_90", "TORCH_CUDA_ARCH_LIST=6.1"),
        ((8, 6), "sm_80", "sm_75 sm_90", "TORCH_CUDA_ARCH_LIST=8.6"),
        ((9, 0), "sm_90a", None, "without its CUDA kernels"),
        ((8, 9), "sm_86", "sm_80", None),
        ((12, 0), "sm_120", "sm_75 sm_90", None),
    ],
)
def test_a_gpu_without_code_gets_advice(monkeypatch, capability, in_torch, in_fastdet, advice):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", in_torch.split)
    module = SimpleNamespace(build_info=lambda: {"architectures": in_fastdet})
    monkeypatch.setattr(_native, "cuda", module if in_fastdet else None)
    assert gpu_problem(0) is None if advice is None else advice in gpu_problem(0)


def test_a_build_without_nvcc_refuses_cuda_tensors(monkeypatch):
    monkeypatch.setattr(_native, "cuda", None)
    _library.define("without_cuda(Tensor input) -> Tensor")
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match="reinstall fastdet"):
        torch.ops.fastdet.without_cuda.default.redispatch(cuda, torch.zeros(1))
