import copy

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from fastdet.nn import DilatedConvChain
from tests.ops.dilated_chain.chains import norms_of, random_chain, random_map


def through_children(chain, features):
    for layer in chain.layers:
        hidden = layer.conv1(layer.norm1(features).relu())
        features = torch.cat([features, layer.conv2(layer.norm2(hidden).relu())], 1)
    return chain.project(features)


def average_cumulatively(chain):
    for norm in norms_of(chain):
        norm.momentum = None


def drop_running_statistics(chain):
    chain.layers[0].norm2 = nn.BatchNorm2d(8, track_running_stats=False)


def stop_tracking(chain):
    chain.layers[1].norm1.track_running_stats = False


def freeze_one(chain):
    chain.layers[0].norm1 = FrozenBatchNorm2d(8)


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.train,
        average_cumulatively,
        drop_running_statistics,
        stop_tracking,
        freeze_one,
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_it_behaves_as_its_children_would(change):
    fused = random_chain(training=True)
    change(fused)
    plain = copy.deepcopy(fused)
    for training in (True, True, False):
        input = random_map(2, 8, 5, 6)
        torch.testing.assert_close(fused.train(training)(input), through_children(plain.train(training), input))
        torch.testing.assert_close(fused.state_dict(), plain.state_dict())


def test_the_default_size():
    with torch.device("meta"):
        chain = DilatedConvChain(768)
    inputs = 768 + 780 + 792
    expected = 2 * (inputs + 3 * 48) + 48 * inputs + 3 * 9 * 48 * 12 + 804 * 768 + 768
    assert sum(parameter.numel() for parameter in chain.parameters()) == expected
    assert [layer.conv2.dilation for layer in chain.layers] == [(1, 1), (2, 2), (3, 3)]


def test_two_passes_before_one_backward_with_an_in_place_relu():
    fused = random_chain(training=True).to(memory_format=torch.channels_last)
    fused.layers[0].conv1.requires_grad_(False)
    plain, input = copy.deepcopy(fused), random_map(2, 8, 5, 6)
    fused(fused(input).relu_()).mean().backward()
    through_children(plain, through_children(plain, input).relu_()).mean().backward()
    torch.testing.assert_close(*([parameter.grad for parameter in chain.parameters()] for chain in (fused, plain)))


def test_statistics_shared_between_processes_are_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    chain = nn.SyncBatchNorm.convert_sync_batchnorm(random_chain(training=True))
    with pytest.raises(ValueError, match="between processes"):
        chain(random_map(2, 8, 3, 3))


def test_a_norm_folded_into_a_convolution_is_refused():
    chain = random_chain()
    chain.layers[0].conv1 = nn.utils.fuse_conv_bn_eval(chain.layers[0].conv1, chain.layers[0].norm2)
    with pytest.raises(ValueError, match="take no bias"):
        chain(random_map(2, 8, 3, 3))


@pytest.mark.parametrize("wrong", [{"channels": 0}, {"growth": -1}, {"dilations": ()}, {"dilations": (1, 0)}])
def test_wrong_sizes_are_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        DilatedConvChain(**{"channels": 8} | wrong)
