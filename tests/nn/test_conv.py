import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdet.nn.conv import Conv, ConvSequence
from fastdet.nn.folding import fold, fold_batch_norms
from tests.models.gpu_path import gpu_path


def ours_and_plain(kernel, stride, padding, dilation):
    plain = nn.Sequential(nn.Conv2d(16, 18, kernel, stride, padding, dilation), nn.BatchNorm2d(18), nn.ReLU())
    for tensor in [*plain[1].parameters(), plain[1].running_mean, plain[1].running_var]:
        tensor.data.uniform_(0.5, 1.5)
    ours = ConvSequence(Conv(16, 18, kernel, stride, padding, dilation), nn.BatchNorm2d(18), nn.ReLU())
    ours.load_state_dict(plain.state_dict())
    return ours, plain


GEOMETRIES = [
    (3, 1, 1, 1),
    (3, 1, 6, 6),
    (3, 1, (2, 3), (2, 3)),
    (3, 2, 1, 1),
    (3, 1, 0, 1),
    (1, 1, 0, 1),
    (5, 1, 2, 1),
]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_fused_sequence_equals_torchs_layers_forward_and_backward(geometry, training):
    x, results = torch.randn(2, 16, 19, 14, requires_grad=True), []
    for layers in ours_and_plain(*geometry):
        y = layers.train(training)(x)
        results.append((y, torch.autograd.grad(y.square().mean(), [x, *layers.parameters()]), layers.state_dict()))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_folding_and_packing_keep_the_result(geometry):
    ours, plain = (layers.eval() for layers in ours_and_plain(*geometry))
    fold(ours, torch.float32, torch.channels_last)
    x = torch.randn(1, 16, 19, 14)
    assert_close(ours(x), plain(x), atol=1e-4, rtol=1e-4)
    assert list(ours.state_dict()) == ["0.weight", "0.bias"]


def test_an_unoptimized_layer_follows_any_change_to_its_weights():
    ours, plain = (layers.eval() for layers in ours_and_plain(3, 1, 1, 1))
    x = torch.randn(1, 16, 19, 14)
    before = ours(x)
    for layers in (ours, plain):
        layers[0].weight.data.mul_(2)
        layers[1].running_mean.data.sub_(1)
    assert not ours(x).allclose(before)
    assert_close(ours(x), plain(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", [contextlib.nullcontext, gpu_path])
@pytest.mark.parametrize("options", [{"padding_mode": "reflect"}, {"groups": 2}, {"padding": "same"}, {"bias": False}])
@pytest.mark.parametrize("norm", [{}, {"affine": False}, {"track_running_stats": False}])
def test_any_convolution_norm_and_pool_stay_torchs(path, options, norm):
    rest = nn.BatchNorm2d(32, **norm), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(2), nn.MaxPool2d(2, 1)
    plain = nn.Sequential(nn.Conv2d(32, 32, 3, **{"padding": 1, **options}), *rest).eval()
    ours = ConvSequence(Conv(32, 32, 3, **{"padding": 1, **options}), *rest).eval()
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(1, 32, 19, 17)
    with path():
        assert_close(ours(x), plain(x), atol=1e-4, rtol=1e-4)


def test_a_norm_that_runs_before_its_convolution_is_not_folded():
    class NormFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = Conv(4, 4, 1), nn.BatchNorm2d(4).eval()
            self.norm.running_mean.normal_()

        def forward(self, x):
            return self.conv(self.norm(x))

    model, x = NormFirst(), torch.randn(1, 4, 3, 3)
    folded = copy.deepcopy(model)
    fold_batch_norms(folded)
    assert_close(folded(x), model(x))
