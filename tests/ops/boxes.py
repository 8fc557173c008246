"""Inputs and comparisons that the tests of the box ops share."""

import math

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from fastdet import ops
from fastdet.ops import reference

NAN, INF = float("nan"), float("inf")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
# Ordinary, flat, points, nested and inverted.
ODD_BOXES = torch.tensor(
    [[0, 0, 10, 10], [2, 5, 8, 5], [5, 2, 5, 8], [5, 5, 5, 5], [0, 0, -0.0, -0.0], [4, 4, 6, 6], [9, 8, 1, 2]]
)


def clustered_boxes(*shape, objects=8, extent=300):
    """Boxes that crowd round a few objects, as a detector's do."""
    centres, sizes = torch.rand(objects, 2) * extent, 15 + torch.rand(objects, 2) * 80
    owner = torch.randint(objects, shape)
    centre = centres[owner] + 0.15 * sizes[owner] * torch.randn(*shape, 2)
    size = sizes[owner] * (0.2 * torch.randn(*shape, 2)).exp()
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def lattice_boxes(*shape):
    """Small integer boxes: many are equal or flat, and many IoUs tie or land exactly on a threshold."""
    corner = torch.randint(8, (*shape, 2))
    return torch.cat([corner, corner + torch.randint(6, (*shape, 2))], dim=-1).float()


def disjoint_boxes(count):
    cells = torch.arange(count)
    corner = torch.stack([cells % 300, cells // 300], dim=1) * 10.0
    return torch.cat([corner, corner + 8], dim=1)


def boxes_at_the_edge_of_rounding(count, dtype):
    """Pairs whose IoU is within rounding of 0.5, from boxes whose area underflows to those whose area overflows."""
    limits = torch.finfo(dtype)
    exponents = torch.linspace(math.log2(limits.tiny) / 2 - 14, math.log2(limits.max) / 2, count // 2)
    size = (torch.rand(count // 2, 2, dtype=dtype) + 1) * 2 ** exponents.to(dtype)[:, None]
    corner = size * torch.tensor([0, 3, -1000, 0.05 / limits.eps], dtype=dtype)[torch.randint(4, size.shape)]
    shift = size * torch.tensor([1 / 3, 0], dtype=dtype) * (1 + limits.eps * torch.randint(-4, 5, size.shape).to(dtype))
    first = torch.cat([corner, corner + size], dim=1)
    return torch.cat([first, first + shift.repeat(1, 2)])


def spoiled(values, share=0.03):
    """A copy with some values non-finite, huge, tiny or negative."""
    bad = torch.tensor([NAN, INF, -INF, 3e38, -3e38, 1e20, -1e4, 1e-42, -0.0], dtype=torch.float64).to(values.dtype)
    return torch.where(torch.rand(values.shape) < share, bad[torch.randint(len(bad), values.shape)], values)


def _offset(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _sliced(tensor):
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 1)[..., 1:].copy_(tensor)


def _spaced(tensor):
    return tensor.new_zeros(*tensor.shape, 3)[..., 1].copy_(tensor)


def _transposed(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


# Each gives the same values in other memory.
VIEWS = [torch.clone, _offset, _sliced, _spaced, _transposed]

seeds = st.integers(0, 2**31)
dtypes = st.sampled_from(FLOATS)
views = st.sampled_from(VIEWS)
box_makers = st.sampled_from([clustered_boxes, lattice_boxes])


def sizes_around(*boundaries):
    return st.sampled_from([size + step for size in boundaries for step in (-1, 0, 1)]) | st.integers(0, 40)


def call(backend, name, *args, view=None, **kwargs):
    """Runs an op on the back end, with CPU tensors in and out."""

    def place(tensor):
        return view(tensor.to(backend.device)) if view else tensor.to(backend.device)

    args, kwargs = tree_map_only(torch.Tensor, place, (args, kwargs))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, getattr(ops, name)(*args, **kwargs))


def uneven_like(result):
    return (torch.arange(result.numel()) % 5 + 2).reshape(result.shape).to(result) / 4


def differentiate(function, boxes1, boxes2, *args, device="cpu", view=torch.clone, weight=None, **kwargs):
    """The result and both gradients, on the CPU. Each pair gets a different gradient."""
    leaves = [view(torch.as_tensor(boxes).to(device)).requires_grad_() for boxes in (boxes1, boxes2)]
    if weight is not None:
        kwargs["weight"] = view(weight.to(device))
    result = function(*leaves, *args, **kwargs)
    return [each.detach().cpu() for each in (result, *torch.autograd.grad(result, leaves, uneven_like(result)))]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check(backend, name, *args, view=None, **kwargs):
    """Asserts that an op gives exactly what its reference does, and returns that."""
    result = call(backend, name, *args, view=view, **kwargs)
    assert_same(result, getattr(reference, name)(*args, **kwargs))
    return result
