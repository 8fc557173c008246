import pytest
import torch
from torch.testing import assert_close

from fastdet.nn import DilatedConvChain
from fastdet.nn.attention import DoubleAttention
from fastdet.nn.enhancement import ContextBlock, DeconvFusion, EnhancedFeatureBlock, ParallelDilatedConvs


def parameters(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize("split", [0.25, 0.5, 0.75, 1.0])
def test_efb_convolves_its_share_and_adds_the_gated_input(split):
    block, x, width = EnhancedFeatureBlock(32, split), torch.randn(2, 32, 5, 5), int(32 * split)
    wanted = torch.cat([block.convs(x[:, :width]), x[:, width:]], 1) + x * x.mean(1, keepdim=True).sigmoid()
    assert_close(block(x), wanted)


@pytest.mark.parametrize("stacked", [True, False])
def test_cfb_branches_see_three_five_and_seven_cells(stacked):
    block, impulse = ContextBlock(32, stacked), torch.zeros(1, 32, 9, 9)
    impulse[..., 4, 4] = torch.rand(32)
    assert [int(part.any(1).any(1).sum()) for part in block(impulse).split([16, 8, 8], 1)] == [3, 5, 7]


@pytest.mark.parametrize(("concat", "channels"), [(False, 8), (True, 16)])
@pytest.mark.parametrize(("shallow", "deep"), [(38, 19), (19, 10)])
def test_the_deeper_map_is_brought_to_an_even_or_odd_size(shallow, deep, concat, channels):
    fused = DeconvFusion(4, 6, 8, concat)(torch.randn(1, 4, shallow, shallow), torch.randn(1, 6, deep, deep))
    assert fused.shape == (1, channels, shallow, shallow) and fused.min() == 0


def test_dab_adds_one_weight_per_position_to_one_per_channel():
    block, x = DoubleAttention(64), torch.rand(1, 64, 6, 6) + 1
    by_channel = block(x) / x - block.spatial(x)
    assert block.spatial(x).shape == (1, 1, 6, 6)
    assert_close(by_channel, by_channel[..., :1, :1].expand_as(x))


def test_mfem_has_far_fewer_parameters_than_parallel_branches():
    assert (parameters(DilatedConvChain(512)), parameters(ParallelDilatedConvs(512))) == (375_528, 7_867_904)
