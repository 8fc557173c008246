"""Linear assignment by shortest augmenting paths, with the sums and the ties of csrc/linear_assignment."""

import torch
from torch import Tensor

UNSOLVED = -2


def linear_assignment(cost: Tensor, counts: Tensor) -> Tensor:
    """See `fastdet.ops.linear_assignment`."""
    result = torch.full((cost.shape[0], cost.shape[2]), -1)
    for number, count in enumerate(counts.clamp(0, cost.shape[2]).tolist()):
        own = cost[number, :, :count].detach().cpu().double()  # not every device has fp64
        rows_are_boxes = count <= len(own)
        solution = _solve(own.T if rows_are_boxes else own) if (own > -torch.inf).all() else None
        result[number, :count] = UNSOLVED if solution is None else solution[rows_are_boxes]
    return result.to(cost.device)


def _solve(cost: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each column's row and each row's column, for no more rows than columns. None if there is no solution."""
    rows, columns = cost.shape
    row_dual, column_dual = cost.new_zeros(rows), cost.new_zeros(columns)
    row_of, column_of = torch.full((columns,), -1), torch.full((rows,), -1)
    for first_row in range(rows):
        distance, via = cost.new_full((columns,), torch.inf), torch.full((columns,), -1)
        closed = torch.zeros(columns, dtype=torch.bool)
        row, reached = first_row, cost.new_zeros(())
        while row >= 0:
            through = reached - row_dual[row] + cost[row] - column_dual
            shorter = (through < distance) & ~closed
            distance, via = through.where(shorter, distance), via.masked_fill(shorter, row)
            reached = distance[~closed].min()
            if not reached.isfinite():
                return None
            nearest = (distance == reached) & ~closed
            column = int((nearest * (1 + (row_of < 0))).argmax())  # the first that is free, or else the first
            closed[column], row = True, int(row_of[column])
        slack, held = reached - distance, closed & (row_of >= 0)
        column_dual[closed] -= slack[closed]
        row_dual[row_of[held]] += slack[held]
        row_dual[first_row] += reached
        while column >= 0:
            row = int(via[column])
            row_of[column], column_of[row], column = row, column, int(column_of[row])
    return row_of, column_of
