import pytest
import torch
from scipy.optimize import linear_sum_assignment

from fastdet import ops
from fastdet.ops import reference


def solve(backend, cost, counts):
    return ops.linear_assignment(cost.to(backend.device), torch.tensor(counts, device=backend.device)).cpu()


def scipys(cost, counts):
    result = torch.full((len(cost), cost.shape[2]), -1)
    for own, matrix, count in zip(result, cost, counts, strict=True):
        queries, boxes = linear_sum_assignment(matrix[:, :count].double())
        own[boxes] = torch.from_numpy(queries)
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("queries", "boxes"), [(1, 1), (7, 9), (17, 17), (129, 12), (6, 130), (1001, 3)])
def test_pairs_equal_scipys(backend, queries, boxes, dtype):
    cost, counts = torch.randn(4, boxes, queries, dtype=dtype).mT, [boxes, 0, boxes // 2, 1]
    for matrix, count in zip(cost, counts, strict=True):
        matrix[:, count:] = torch.nan
    assert solve(backend, cost, counts).equal(scipys(cost, counts))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_ties_go_as_in_the_reference_and_the_total_is_scipys(backend, dtype):
    cost, counts = (
        (torch.arange(14)[:, None] * torch.arange(20) // 9 + torch.randint(3, (3, 14, 20))).to(dtype),
        [20, 14, 9],
    )
    found = solve(backend, cost, counts)
    assert found.equal(reference.linear_assignment(cost, torch.tensor(counts)))

    def totals(queries):
        return (cost.double().gather(1, queries.clamp(min=0)[:, None])[:, 0] * (queries >= 0)).sum(1)

    assert totals(found).equal(totals(scipys(cost, counts)))


def test_forbidden_pairs_are_avoided_and_a_bad_problem_is_marked_alone(backend):
    cost, counts = torch.rand(5, 12, 7), [6] * 5
    cost[0][torch.rand(12, 7) < 0.5] = torch.inf
    expected = scipys(cost, counts)
    cost[1, 11, 5], cost[2, 0, 0], cost[3, 1:, :2], expected[1:4, :6] = torch.nan, -torch.inf, torch.inf, ops.UNSOLVED
    assert solve(backend, cost, counts).equal(expected)
    assert reference.linear_assignment(cost, torch.tensor(counts)).equal(expected)


def test_costs_whose_sums_overflow_end(backend):
    cost = torch.randint(-1, 2, (8, 6, 6)).double() * torch.finfo(torch.float64).max
    found = solve(backend, cost, [6] * 8)
    assert all(own.tolist() == [ops.UNSOLVED] * 6 or sorted(own.tolist()) == [*range(6)] for own in found)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_input(backend, shape):
    counts = torch.full(shape[:1], shape[2], device=backend.device)
    found = ops.linear_assignment(torch.rand(shape, device=backend.device), counts)
    assert found.cpu().equal(torch.full((shape[0], shape[2]), -1))


@pytest.mark.parametrize(
    ("cost", "counts", "name"),
    [((2, 3), [1, 1], "cost"), ((2, 3, 4), [1], "counts"), ((1, 3, 4), [1.0], "counts"), ((1, 3, 4), [5], "counts")],
)
def test_a_wrong_argument_is_named(cost, counts, name):
    with pytest.raises(RuntimeError, match=f"linear_assignment: {name}"):
        ops.linear_assignment(torch.rand(cost), torch.tensor(counts))


def test_a_gpu_takes_one_launch_and_clamps_the_counts(emulator):
    cost = torch.rand(2, 5, 3)
    assert ops.linear_assignment(cost, torch.tensor([9, -4])).equal(scipys(cost, [3, 0]))
    assert (emulator.launches, emulator.reads) == (1, 0)
