import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdet.nn.conv import Conv, ConvSequence, fold_batch_norms, pack_weights


def twins(kernel, stride, padding, dilation):
    plain = nn.Sequential(nn.Conv2d(8, 12, kernel, stride, padding, dilation), nn.BatchNorm2d(12), nn.ReLU())
    for tensor in [*plain[1].parameters(), plain[1].running_mean, plain[1].running_var]:
        tensor.data.uniform_(0.5, 1.5)
    ours = ConvSequence(Conv(8, 12, kernel, stride, padding, dilation), nn.BatchNorm2d(12), nn.ReLU())
    ours.load_state_dict(plain.state_dict())
    return ours, plain


FORMS = [(3, 1, 1, 1), (3, 1, 6, 6), (3, 1, (2, 3), (2, 3)), (3, 2, 1, 1), (3, 1, 0, 1), (1, 1, 0, 1), (5, 1, 2, 1)]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_fused_sequence_equals_torchs_layers_forward_and_backward(form, training):
    x, results = torch.randn(2, 8, 19, 14, requires_grad=True), []
    for layers in twins(*form):
        y = layers.train(training)(x)
        results.append((y, torch.autograd.grad(y.square().mean(), [x, *layers.parameters()]), layers.state_dict()))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_folding_and_packing_keep_the_result(form):
    ours, plain = (layers.eval() for layers in twins(*form))
    fold_batch_norms(ours)
    pack_weights(ours)
    x = torch.randn(1, 8, 19, 14)
    assert_close(ours(x), plain(x), atol=1e-4, rtol=1e-4)
    assert list(ours.state_dict()) == ["0.weight", "0.bias"]


def test_an_unoptimized_layer_follows_any_change_to_its_weights():
    ours, plain = (layers.eval() for layers in twins(3, 1, 1, 1))
    x = torch.randn(1, 8, 19, 14)
    before = ours(x)
    for layers in (ours, plain):
        layers[0].weight.data.mul_(2)
        layers[1].running_mean.data.sub_(1)
    assert not ours(x).allclose(before)
    assert_close(ours(x), plain(x), atol=1e-4, rtol=1e-4)
