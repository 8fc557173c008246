"""Makes CPU tensors take the branches that a GPU's do."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from harness.traffic import as_on_a_gpu


@torch.library.custom_op(
    "stand_in::fused_convolution",
    mutates_args=(),
    schema="(Tensor input, Tensor weight, Tensor? residual, float alpha, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, int groups) -> Tensor",
)
def _convolve(input, weight, residual, alpha, bias, stride, padding, dilation, groups):
    """One op, as cuDNN's is one launch."""
    output = F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    assert residual is None or residual.shape == output.shape
    return (output if residual is None else output + alpha * residual).relu()


@contextlib.contextmanager
def gpu_path():
    with (
        as_on_a_gpu(),
        mock.patch.object(torch, "cudnn_convolution_add_relu", _convolve),
        mock.patch.object(torch, "cudnn_convolution_relu", lambda x, w, *rest: _convolve(x, w, None, 0, *rest)),
    ):
        yield
