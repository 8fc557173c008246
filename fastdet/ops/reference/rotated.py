"""The overlaps of rotated boxes. csrc/common/rotated_box.h does the same operations in the same order."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

OverlapKind = Literal["polygon", "probiou"]

KINDS = ("polygon", "probiou")
POLYGON, PROBIOU = range(2)
EPS = 1e-7  # Ultralytics' default
LIMIT = 2.0**30  # no fourth power of a smaller number overflows


class Shape(NamedTuple):
    """`a` and `b` are the sizes along a box's own axes: half its sides, or its standard deviations."""

    x: Tensor
    y: Tensor
    a: Tensor
    b: Tensor
    cos: Tensor
    sin: Tensor


def is_good(boxes: Tensor) -> Tensor:
    return (boxes.abs() < LIMIT).all(-1)


def overlap(kind: int, first: Tensor, second: Tensor, eps: float = EPS, added_variance: float = 0) -> Tensor:
    """Of boxes `[..., 5]`, broadcast. A pair with a bad box gets a NaN whose gradient reaches that box alone."""
    (first, nan1), (second, nan2) = _screened(first), _screened(second)
    if kind == POLYGON:
        value = _polygon_iou(_half_sides(first), _half_sides(second))
    else:
        value = _probiou(_gaussian(first, added_variance), _gaussian(second, added_variance), eps)
    return torch.where(nan1 + nan2 == 0, value, nan1 + nan2)


def _screened(boxes: Tensor) -> tuple[Tensor, Tensor]:
    good = is_good(boxes)[..., None]
    return torch.where(good, boxes, 0), torch.where(good, 0, boxes * torch.where(good, 0, torch.nan)).sum(-1)


def _wide(values: Tensor) -> Tensor:
    return values if values.is_mps else values.double()  # MPS has no fp64


def _sqrt(values: Tensor) -> Tensor:
    """Correctly rounded, which torch's fp32 root need not be, and with no gradient at 0."""
    return torch.where(values > 0, _wide(torch.where(values > 0, values, 1)).sqrt().to(values.dtype), 0)


def _half_sides(boxes: Tensor) -> Shape:
    x, y, width, height, angle = boxes.unbind(-1)
    return Shape(x, y, width.abs() / 2, height.abs() / 2, _wide(angle).cos(), _wide(angle).sin())


def _polygon_iou(one: Shape, two: Shape) -> Tensor:
    """The shared area is the area inside the second box's outline, once that is clamped to the first box."""
    dx, dy = _wide(two.x) - _wide(one.x), _wide(two.y) - _wide(one.y)
    x, y = (each.to(one.x.dtype) for each in _in_frame(one, dx, dy))
    cos, sin = (each.to(one.x.dtype) for each in _in_frame(one, two.cos, two.sin))
    ax, ay, bx, by = two.a * cos, two.a * sin, -(two.b * sin), two.b * cos
    corners = [(x + (ax + bx), y + (ay + by)), (x - (ax - bx), y - (ay - by))]
    corners += [(x - (ax + bx), y - (ay + by)), (x + (ax - bx), y + (ay - by))]
    edges = [_under_edge(one, *corners[i], *corners[(i + 1) % 4]) for i in range(4)]
    outline = (edges[0] + edges[2]) + (edges[1] + edges[3])

    c, s = cos.abs(), sin.abs()
    meet = (x.abs() < one.a + (two.a * c + two.b * s)) & (y.abs() < one.b + (two.a * s + two.b * c))
    meet &= (cos * x + sin * y).abs() < two.a + (one.a * c + one.b * s)
    meet &= (cos * y - sin * x).abs() < two.b + (one.a * s + one.b * c)
    area1, area2 = 4 * one.a * one.b, 4 * two.a * two.b
    shared = torch.where(meet, outline.minimum(area1.minimum(area2)), 0)
    return torch.where(shared > 0, shared / torch.where(shared > 0, area1 + area2 - shared, 1), 0)


def _in_frame(box: Shape, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return box.cos * x + box.sin * y, box.cos * y - box.sin * x


def _under_edge(box: Shape, x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor) -> Tensor:
    """The integral of clamped x by clamped y along an edge."""
    low, high = y1.clamp(-box.b, box.b), y2.clamp(-box.b, box.b)
    rises = (high - low).abs() > 2.0**-90
    slope = (x2 - x1) / torch.where(rises, y2 - y1, 1)
    start, end = x1 + (low - y1) * slope, x2 + (high - y2) * slope
    left, right = start.clamp(-box.a, box.a), end.clamp(-box.a, box.a)
    lean = ((end - right) - (left - start)) / torch.where(left != right, end - start, 1)
    return torch.where(rises, ((left + right) + (right - left) * lean) * ((high - low) * 0.5), 0)


def _gaussian(boxes: Tensor, added_variance: float) -> Shape:
    x, y, width, height, angle = boxes.unbind(-1)
    a, b = (_sqrt(side.square() * (1 / 12) + added_variance) for side in (width, height))
    return Shape(x, y, a, b, _wide(angle).cos().to(x.dtype), _wide(angle).sin().to(x.dtype))


def _probiou(one: Shape, two: Shape, eps: float) -> Tensor:
    """1 minus the Hellinger distance. The Bhattacharyya coefficient is `exp(-exponent) / root`."""
    (u1, v1), (u2, v2) = (_in_frame(box, one.x - two.x, one.y - two.y) for box in (one, two))
    cos, sin = _in_frame(one, two.cos, two.sin)
    aspects, crossed = one.a * two.b - two.a * one.b, one.a * two.a - one.b * two.b
    excess = (one.a * one.b - two.a * two.b).square() + ((cos * aspects).square() + (sin * crossed).square())
    spread = ((one.b * u1).square() + (one.a * v1).square()) + ((two.b * u2).square() + (two.a * v2).square())
    joint = 4 * (one.a * one.b) * (two.a * two.b)  # 4 √(det Σ1 det Σ2)
    has_area = joint > 1e-36
    joint = torch.where(has_area, joint, 1)
    determinant = joint + excess  # of Σ1 + Σ2
    surplus = ((excess - eps) / (joint + eps)).clamp(max=1e30) + eps  # root² - 1
    root = _sqrt((determinant / (joint + eps)).clamp(max=1e30) + eps)
    exponent = (0.25 * spread / (determinant + eps)).clamp(max=40)
    squared_distance = (surplus / (1 + root) + _one_minus_exp(exponent)) / root
    return torch.where(has_area, (1 - _sqrt(squared_distance.clamp(min=eps) + eps)).clamp(min=0), 0)


def _one_minus_exp(x: Tensor) -> Tensor:
    """`1 - exp(-x)`, rounded alike on every device: a series for `x / 32`, and five doublings."""
    part, series = x / 32, torch.ones_like(x)
    for n in range(5 if x.dtype == torch.float32 else 11, 1, -1):
        series = 1 - series * (part * (1 / n))
    result = series * part
    for _ in range(5):
        result = result * (2 - result)
    return result
