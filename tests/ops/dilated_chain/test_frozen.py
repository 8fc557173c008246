"""`DilatedConvChain.freeze`: the same results from fewer launches."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.dilated_chain.chains import LAYOUTS, assert_identical, norms_of, random_chain, random_map, results


def frozen(chain):
    chain = copy.deepcopy(chain)
    chain.freeze()
    return chain


class Work(TorchDispatchMode):
    """The ops that do more than make a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@torch.no_grad()
def test_freezing_changes_no_bit(backend, layout, dtype):
    chain = random_chain(20, 12, 8, (1, 2, 3), device=backend.device).to(dtype)
    input = random_map(2, 20, 5, 7, layout=layout, dtype=dtype, device=backend.device)
    actual = frozen(chain)(input)
    assert torch.equal(actual, chain(input))
    assert actual.dtype == dtype and actual.is_contiguous(memory_format=LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("channels", "launches"), [(8, 4), (128, 5)], ids=["whole", "split-channels"])
@torch.no_grad()
def test_a_call_is_a_few_launches_and_two_library_calls(emulator, layout, channels, launches):
    chain = frozen(random_chain(channels, dilations=(1, 2, 3)).half())
    input = random_map(2, channels, 3, 3, layout=layout, dtype=torch.float16)
    emulator.reset()
    with Work() as work:
        chain(input)
    assert work.names == ["_chain_layers", "convolution", "baddbmm_"]
    assert emulator.launches == launches


@torch.no_grad()
def test_on_the_meta_device():
    assert frozen(random_chain(device="meta"))(torch.empty(2, 8, 5, 6, device="meta")).shape == (2, 8, 5, 6)


@torch.no_grad()
def test_other_calls_go_the_ordinary_way():
    chain, input = random_chain(), random_map(2, 8, 4, 5)
    ready = frozen(chain)
    with torch.enable_grad():
        assert_identical(results(ready, input), results(chain, input))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ready(input), chain(input))
    assert ready(input[:0]).shape == (0, 8, 4, 5)
    with pytest.raises(ValueError, match=r"input must have shape \[\*, 8"):
        ready(input[:, :7])
    assert torch.equal(ready.double()(input.double()), chain.double()(input.double()))


@torch.no_grad()
def test_the_implementation_may_change_afterwards():
    chain, input = frozen(random_chain()), random_map(2, 8, 4, 5)
    chain.implementation = "reference"
    with Work() as work:
        chain(input)
    assert "_chain_layers" not in work.names
    chain.implementation = "triton"
    with pytest.raises(ValueError, match='"triton" needs'):
        chain(input)


@torch.no_grad()
def test_training_undoes_it():
    chain, input = random_chain(), random_map(2, 8, 4, 5)
    ready = frozen(chain)
    assert ready.state_dict().keys() == chain.state_dict().keys()
    for training in (True, False):
        assert torch.equal(ready.train(training)(input), chain.train(training)(input))


def test_batch_statistics_cannot_be_frozen():
    chain = random_chain()
    norms_of(chain)[1].train()
    with pytest.raises(ValueError, match="running statistics in every norm"):
        chain.freeze()
    assert norms_of(chain)[1].num_batches_tracked == 0
