"""Makes CPU tensors take the branches that a GPU's do."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F


def _convolve(input, weight, residual, alpha, *rest):
    output = F.conv2d(input, weight, *rest)
    assert residual is None or residual.shape == output.shape
    return (output if residual is None else output + alpha * residual).relu()


@contextlib.contextmanager
def gpu_form():
    with (
        mock.patch("fastdet.nn.conv.takes_cpu_form", lambda _: False),
        mock.patch("fastdet.nn.necks.takes_cpu_form", lambda _: False),
        mock.patch("fastdet.nn.folding.takes_cpu_form", lambda _: False),
        mock.patch.object(torch, "cudnn_convolution_add_relu", _convolve),
        mock.patch.object(torch, "cudnn_convolution_relu", lambda x, w, *rest: _convolve(x, w, None, 0, *rest)),
    ):
        yield
