import pytest
import torch

from fastdet import ops
from fastdet.ops import reference


@pytest.mark.parametrize(
    ("priors", "count", "fraction"),
    [(0, 4, 0.5), (9, 0, 0.5), (9, 16, 0.25), (513, 40, 0.3), (513, 40, 0), (1100, 9, 1)],
)
def test_it_equals_the_reference_with_tied_and_nan_keys(backend, priors, count, fraction):
    matches = torch.stack([torch.randint(low, high, (priors,)) for low, high in [(-2, 3), (-1, 0), (0, 2), (-2, -1)]])
    keys = torch.randint(40, matches.shape).float()
    keys[:, :1] = torch.nan
    found = ops.sample_matches(matches.to(backend.device), count, fraction, keys=keys.to(backend.device))
    assert found.cpu().equal(reference.sample_matches(matches, count, fraction, keys=keys))


def test_the_sample_is_balanced_and_uniform():
    matches = torch.tensor([0] * 4 + [ops.IGNORED] * 2 + [ops.BACKGROUND] * 12).expand(4000, -1)
    rows = ops.sample_matches(matches, 8, 0.25)
    assert (rows.diff() > 0).all() and ((rows < 4).sum(1) == 2).all()
    shares = rows.flatten().bincount() / len(rows)
    torch.testing.assert_close(shares, torch.tensor([0.5] * 4 + [0] * 2 + [0.5] * 12), rtol=0.08, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("matches", torch.rand(2, 5)), ("keys", torch.rand(2, 4)), ("count", -1), ("positive_fraction", 1.5)],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(RuntimeError, match=f"sample_matches: {name}"):
        ops.sample_matches(**{"matches": torch.zeros(2, 5).long(), "count": 3, "positive_fraction": 0.5, name: value})
