import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdet import ops
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, call, check


def random_matches(*shape, positives=0.05):
    draw = torch.rand(shape)
    return torch.where(draw < positives, torch.randint(5, shape), torch.where(draw > 0.9, -2, -1))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (3, 1), (3, 257), (2, 2049), (2, 8732)])
def test_the_mask_matches_the_reference(backend, shape):
    check(backend, "hard_negative_mask", -torch.rand(shape).log(), random_matches(*shape))


def test_the_mask_matches_the_two_sorts_of_torchvisions_ssd(backend):
    losses, matches = torch.rand(3, 1000), random_matches(3, 1000).clamp(min=-1)
    places = losses.masked_fill(matches >= 0, -INF).sort(1, descending=True)[1].sort(1)[1]
    assert_same(call(backend, "hard_negative_mask", losses, matches), places < 3 * (matches >= 0).sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("ratio", "min_negatives", "expected"),
    [
        (3, 0, [3, 0]),
        (3, 2, [3, 2]),
        (1.9, 0, [1, 0]),
        (0, 0, [0, 0]),
        (0, 4, [4, 4]),
        (1e300, 0, [6, 0]),
        (3, 2**62, [6, 8]),
    ],
)
def test_each_image_gets_its_own_number_of_negatives(backend, ratio, min_negatives, expected):
    matches = torch.tensor([[0, -2, *[-1] * 6], [-1] * 8])
    mask = check(backend, "hard_negative_mask", torch.rand(2, 8), matches, ratio, min_negatives)
    assert mask.sum(1).tolist() == expected
    assert (matches[mask] == -1).all()


def test_equal_losses_go_by_index(backend):
    losses = torch.zeros(1, 5000) * torch.randn(5000)  # 0 and -0
    mask = call(backend, "hard_negative_mask", losses, torch.full((1, 5000), -1), min_negatives=2500)
    assert_same(mask[0], torch.arange(5000) < 2500)


@pytest.mark.parametrize("dtype", make.FLOATS)
def test_nan_is_the_largest_loss(backend, dtype):
    losses = torch.tensor([[-INF, 1, INF, -NAN, -1, NAN]], dtype=dtype)
    for count in range(7):
        mask = check(backend, "hard_negative_mask", losses, torch.full((1, 6), -1), min_negatives=count)
        assert mask[0].nonzero().flatten().tolist() == sorted([3, 5, 2, 1, 4, 0][:count])


def test_sampling_from_268569_random_keys(backend):
    mask = check(backend, "hard_negative_mask", torch.rand(1, 268_569), random_matches(1, 268_569), 0, 256)
    assert mask.sum() == 256


@given(
    seed=make.seeds,
    count=make.sizes_around(16, 32, 256, 512, 2048, 4096),
    dtype=make.dtypes,
    index_dtype=st.sampled_from([torch.int64, torch.int32, torch.int8]),
    view=make.views,
    decimals=st.sampled_from([0, 2, 7]),
    ratio=st.sampled_from([0, 0.5, 3, 100]),
    min_negatives=st.sampled_from([0, 1, 300]),
)
def test_any_input_gives_the_reference_result(
    backend, seed, count, dtype, index_dtype, view, decimals, ratio, min_negatives
):
    torch.manual_seed(seed)
    losses = make.spoiled(torch.randn(2, count).round(decimals=decimals).to(dtype), 0.01)
    check(
        backend, "hard_negative_mask", losses, random_matches(2, count).to(index_dtype), ratio, min_negatives, view=view
    )


def test_a_batch_takes_four_launches_and_no_wait(emulator):
    ops.hard_negative_mask(torch.rand(3, 500), random_matches(3, 500))
    assert (emulator.launches, emulator.reads) == (4, 0)
