import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from fastdet import ops
from fastdet.ops import reference
from tests.ops import boxes as make
from tests.ops.boxes import INF, NAN, assert_same, call, check, clustered_boxes, disjoint_boxes

FORCES = ["none", "bipartite", "best"]
RPN = {"positive_iou": 0.7, "negative_iou": 0.3}
SSD = {"positive_iou": 0.5, "negative_iou": 0.5}
PRIORS = torch.tensor([[0.0, 0, 10, 10], [5, 0, 15, 10], [40, 40, 50, 50]])


def grid_priors(cells, step=8):
    """Three shapes on each cell of a square grid."""
    centres = torch.cartesian_prod(torch.arange(cells), torch.arange(cells)).flip(1)[:, None] * float(step)
    halves = torch.tensor([[4.0, 4], [6, 3], [3, 6]]) * step
    return torch.cat([centres - halves, centres + halves], dim=-1).flatten(0, 1)


def match_one(backend, priors, boxes, **options):
    boxes = torch.as_tensor(boxes, dtype=torch.float32)
    return check(backend, "match_priors", priors, boxes[None], torch.tensor([len(boxes)]), **options)[0].tolist()


@pytest.mark.parametrize("force", FORCES)
@pytest.mark.parametrize(
    ("prior_shape", "box_count"), [((1,), 3), ((255,), 8), ((3, 257), 8), ((600,), 257), ((4100,), 20)]
)
def test_matches_equal_the_float64_reference(backend, prior_shape, box_count, force):
    priors, boxes = clustered_boxes(*prior_shape, extent=100), clustered_boxes(3, box_count, extent=100)
    counts = torch.tensor([box_count, 0, box_count // 2])
    options = {"positive_iou": 0.6, "negative_iou": 0.4, "force": force}
    expected = reference.match_priors(priors.double(), boxes.double(), counts, **options)
    if force == "best":  # rounding decides which of two near-equal IoUs tie
        expected = reference.match_priors(priors, boxes, counts, **options)
    assert_same(call(backend, "match_priors", priors, boxes, counts, **options), expected)


@pytest.mark.parametrize("force", ["none", "best"])
def test_matches_equal_torchvisions(backend, force):
    # The boxes are apart, since torchvision gives a forced prior to its best box, not to the one that forced it.
    priors, corners = grid_priors(40), torch.cartesian_prod(torch.arange(3), torch.arange(2)) * 120.0
    boxes = torch.cat([corners, corners + 30 + 50 * torch.rand(6, 2)], dim=1)[None]
    expected = Matcher(0.7, 0.3, allow_low_quality_matches=force == "best")(box_iou(boxes[0], priors))
    assert_same(call(backend, "match_priors", priors, boxes, torch.tensor([6]), force=force, **RPN)[0], expected)


def test_a_box_that_overlaps_nothing_forces_nothing(backend):
    boxes = [[0, 0, 10, 10], [100, 100, 110, 110]]
    assert match_one(backend, PRIORS, boxes, force="best", **RPN) == [0, -2, -1]
    assert match_one(backend, PRIORS, boxes, force="bipartite", **RPN) == [0, -2, -1]


def test_bipartite_gives_each_box_its_own_prior(backend):
    assert match_one(backend, PRIORS, [[0, 0, 10, 10], [0, 0, 7, 10]], force="bipartite", **SSD) == [0, 1, -1]


def test_ties_go_to_the_lowest_box_unless_best_forces_the_last(backend):
    duplicates = [[0, 0, 10, 10]] * 2
    assert match_one(backend, PRIORS, duplicates, **SSD) == [0, -1, -1]
    assert match_one(backend, PRIORS, duplicates, force="best", **SSD) == [1, -1, -1]
    assert match_one(backend, PRIORS, [[6, 0, 9, 10]], force="best", **SSD) == [0, 0, -1]
    assert match_one(backend, PRIORS, [[6, 0, 9, 10]], force="bipartite", **SSD) == [0, -1, -1]


@pytest.mark.parametrize("force", ["bipartite", "best"])
def test_thresholds_include_their_own_value(backend, force):
    box = [[0, 0, 3, 10]]
    assert match_one(backend, PRIORS, box, positive_iou=0.3, negative_iou=0.3) == [0, -1, -1]
    assert match_one(backend, PRIORS, box, **RPN) == [-2, -1, -1]
    assert match_one(backend, PRIORS, box, force=force, min_iou=0.3, **SSD) == [0, -1, -1]
    assert match_one(backend, PRIORS, box, force=force, min_iou=0.31, **SSD) == [-1, -1, -1]


@pytest.mark.parametrize("spread", [0, 0.5, 8])
def test_bipartite_with_a_crowd_on_the_same_priors(backend, spread):
    boxes = torch.tensor([30, 30, 60, 70]) + spread * torch.randn(40, 4)
    matches = match_one(backend, grid_priors(14), boxes, force="bipartite", positive_iou=1, negative_iou=1)
    assert sorted(match for match in matches if match >= 0) == list(range(40))


@pytest.mark.parametrize("force", FORCES)
def test_bad_boxes_and_padding_change_nothing_else(backend, force):
    priors, boxes = grid_priors(10), clustered_boxes(1, 4, extent=80)
    bad = torch.tensor([[NAN, 0, 50, 50], [0, 0, INF, 50], [-3e38, -3e38, 3e38, 3e38], [50, 50, 0, 0], [9, 9, 9, 9]])
    clean = call(backend, "match_priors", priors, boxes, torch.tensor([4]), force=force, **RPN)
    padded = torch.cat([boxes[0], bad, priors[:3]])
    matches = check(
        backend, "match_priors", torch.cat([priors, bad]), padded[None], torch.tensor([9]), force=force, **RPN
    )
    assert_same(matches, torch.cat([clean, torch.full((1, 5), -1)], dim=1))


@pytest.mark.parametrize("force", FORCES)
@pytest.mark.parametrize(("images", "priors", "boxes"), [(0, 5, 2), (2, 0, 2), (2, 5, 0), (2, 5, 2)])
def test_no_boxes_is_all_background(backend, images, priors, boxes, force):
    arguments = clustered_boxes(priors), clustered_boxes(images, boxes), torch.zeros(images, dtype=torch.int32)
    matches = check(backend, "match_priors", *arguments, positive_iou=0, negative_iou=0, force=force)
    assert_same(matches, torch.full((images, priors), -1))


@pytest.mark.parametrize(("count", "clamped"), [(-1, [-1, -1, -1]), (2, [0, -1, -1]), (2**40, [0, -1, -1])])
def test_a_count_out_of_range_raises_on_the_cpu_and_is_clamped_elsewhere(backend, count, clamped):
    arguments = backend, "match_priors", PRIORS, PRIORS[None, :1], torch.tensor([count])
    if backend.name == "cpu":
        with pytest.raises(RuntimeError, match="gt_counts must be from 0 to 1"):
            call(*arguments, **SSD)
    else:
        assert call(*arguments, **SSD).tolist() == [clamped]


@given(
    seed=make.seeds,
    prior_count=make.sizes_around(16, 256, 512),
    box_count=st.sampled_from([1, 2, 9, 33, 256]),
    per_image=st.booleans(),
    boxes=make.box_makers,
    dtypes=st.tuples(make.dtypes, make.dtypes),
    view=make.views,
    thresholds=st.lists(st.sampled_from([0, 0.2, 0.25, 0.5, 1]), min_size=2, max_size=2).map(sorted),
    force=st.sampled_from(FORCES),
    min_iou=st.sampled_from([0, 0.25, 0.6]),
)
def test_any_input_gives_the_reference_result(
    backend, seed, prior_count, box_count, per_image, boxes, dtypes, view, thresholds, force, min_iou
):
    torch.manual_seed(seed)
    priors, truth = boxes(2, prior_count + box_count).split([prior_count, box_count], dim=1)
    priors, truth = make.spoiled((priors if per_image else priors[0]).to(dtypes[0])), make.spoiled(truth.to(dtypes[1]))
    counts = torch.tensor([box_count, seed % box_count])
    options = {"negative_iou": thresholds[0], "positive_iou": thresholds[1], "force": force, "min_iou": min_iou}
    check(backend, "match_priors", priors, truth, counts, view=view, **options)


@pytest.mark.parametrize(("force", "launches"), [("none", 1), ("best", 3), ("bipartite", 4)])
def test_launch_counts(emulator, force, launches):
    ops.match_priors(grid_priors(10), clustered_boxes(3, 5), torch.tensor([5, 2, 0]), force=force, **SSD)
    assert (emulator.launches, emulator.reads) == (launches, 0)


@pytest.mark.parametrize("force", ["bipartite", pytest.param("best", marks=pytest.mark.slow)])
def test_268569_priors_by_500_boxes(backend, force):
    priors, owners = disjoint_boxes(268_569), torch.randperm(268_569)[:500]
    boxes = priors[owners] - torch.tensor([0, 0, 6, 0])  # IoU 0.25, so only forcing matches them
    expected = torch.full((268_569,), -1).index_put((owners,), torch.arange(500))
    matches = call(backend, "match_priors", priors, boxes[None], torch.tensor([500]), force=force, **RPN)
    assert_same(matches[0], expected)
