"""Rotated boxes for the tests, and oracles that share no code with fastdet."""

import math

import torch


def clustered(*shape, spread=200, objects=12, dtype=torch.float32):
    """Boxes that crowd around a few objects, in position, size and angle."""
    scale = torch.tensor([spread, spread, 50, 20, 7], dtype=dtype)
    boxes = (torch.rand(objects, 5, dtype=dtype) * scale + torch.tensor([0, 0, 4, 4, -3.5]))[
        torch.randint(objects, shape)
    ]
    noise = torch.randn(*shape, 5, dtype=dtype) * 0.2
    centres = boxes[..., :2] + noise[..., :2] * boxes[..., 2:4].mean(-1, keepdim=True)
    return torch.cat([centres, boxes[..., 2:4] * noise[..., 2:4].exp(), boxes[..., 4:] + noise[..., 4:]], -1)


def corners(boxes):
    """`[..., 4, 2]` in fp64."""
    x, y, width, height, angle = boxes.double().unbind(-1)
    signs = torch.tensor([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
    local = torch.complex(signs.real * width[..., None] / 2, signs.imag * height[..., None] / 2)
    return torch.view_as_real(local * (1j * angle).exp()[..., None] + torch.complex(x, y)[..., None])


def shapely_iou(first, second):
    """Of aligned pairs. Shapely's plain overlay can fail on edges that nearly coincide, so it works on a fine grid."""
    import shapely

    origin = first[..., None, :2].double()
    one, two = (shapely.polygons((corners(boxes) - origin).numpy()) for boxes in (first, second))
    shared = shapely.area(shapely.intersection(one, two, grid_size=1e-10))
    return torch.from_numpy(shared / (shapely.area(one) + shapely.area(two) - shared))


def textbook_probiou(first, second, added_variance=0):
    """Of boxes that broadcast, from their covariance matrices in fp64, with no eps."""

    def covariance(boxes):
        cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
        turn = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
        return turn @ torch.diag_embed(boxes[..., 2:4] ** 2 / 12 + added_variance) @ turn.mT

    first, second = torch.broadcast_tensors(first.double(), second.double())
    one, two, offset = covariance(first), covariance(second), (first - second)[..., :2, None]
    mean = (one + two) / 2
    distance = (offset.mT @ mean.inverse() @ offset)[..., 0, 0] / 8 + (
        mean.det() / (one.det() * two.det()).sqrt()
    ).log() / 2
    return 1 - (1 - (-distance).exp()).sqrt()


def hard_pairs(count=200):
    """Pairs of fp32 boxes of the kinds on which polygon clipping usually goes wrong, by name."""
    boxes = clustered(count)
    whole = torch.cat([torch.randint(1, 9, (count, 4)), torch.randint(-4, 5, (count, 1)) * math.pi / 2], 1)
    thin = boxes * torch.tensor([1, 1, 30, 0.002, 1])

    def slid(boxes, along, across):
        offset = torch.complex(along * boxes[:, 2], across * boxes[:, 3]) * (1j * boxes[:, 4]).exp()
        return torch.cat([boxes[:, :2] + torch.view_as_real(offset), boxes[:, 2:]], 1)

    far = torch.tensor([10_000, 10_000, 0, 0, 0])
    return {
        "clustered": (boxes, boxes.roll(1, 0)),
        "equal": (boxes, boxes),
        "nearly equal": (boxes, boxes * (1 + 1e-6 * torch.randn(count, 5))),
        "equal after a quarter turn": (boxes, boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])),
        "touching": (boxes, slid(boxes, 1, 0)),
        "two shared edges": (boxes, slid(boxes, torch.rand(count), 0)),
        "inside, in a corner": (boxes, slid(boxes, 0.25, 0.25) * torch.tensor([1, 1, 0.5, 0.5, 1])),
        "right angles": (whole, whole.roll(1, 0)),
        "thin": (thin, slid(thin, torch.rand(count) / 2, 0.3) + torch.tensor([0, 0, 0, 0, 1e-5])),
        "thin, crossing": (thin, thin + torch.tensor([0, 0, 0, 0, 1])),
        "near 10,000": (boxes + far, slid(boxes, 0.2, 0.1) + far),
        "many turns": (boxes + torch.tensor([0, 0, 0, 0, 1e5]), boxes),
    }


BAD_BOXES = torch.tensor(
    [
        [math.nan, 5, 9, 9, 0],
        [5, math.inf, 9, 9, 0],
        [5, 5, math.inf, 9, 0],
        [5, 5, 9, 1e30, 0],
        [5, 5, 9, 9, -math.inf],
        [5, 5, 9, 9, 2.0**30],
    ]
)
EMPTY_BOXES = torch.tensor([[5, 5, 0, 9, 0.3], [5, 5, 0, 9, 0.3], [5, 5, 9, 0, 1], [5, 5, 0, 0, 0], [5, 5, 0, 0, 0]])
