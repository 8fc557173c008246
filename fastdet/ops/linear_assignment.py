"""Hungarian matching for detection transformers: gives each ground-truth box its own query at the least cost."""

import torch
from torch import Tensor

from fastdet.ops import reference
from fastdet.ops._arguments import constant, require_one_device
from fastdet.ops._library import define, has_kernels

_solve = define("linear_assignment(Tensor cost, Tensor counts) -> Tensor")


def linear_assignment(cost: Tensor, counts: Tensor) -> Tensor:
    """Solves a batch of linear assignment problems exactly, as SciPy's `linear_sum_assignment` solves one.

    Args:
        cost: `[B, Q, G]`, float: the cost of giving a query a box. `+inf` forbids the pair. Columns past a problem's
            count are padding, and are not read.
        counts: `[B]` integers from 0 to `G`.

    Returns:
        `[B, G]` int64: each box's query. It is -1 for padding, and for the boxes left over when there are more boxes
        than queries. It is `UNSOLVED` (-2) for every box of a problem that holds a NaN or `-inf`, or has no solution.
    """
    if not has_kernels(cost):
        return reference.linear_assignment(cost, counts)
    return _solve(constant(cost, torch.float64), counts)


@torch.library.register_fake("fastdet::linear_assignment")
def _fake(cost: Tensor, counts: Tensor) -> Tensor:
    require_one_device(cost=cost, counts=counts)
    return cost.new_empty((cost.shape[0], cost.shape[2]), dtype=torch.int64)
