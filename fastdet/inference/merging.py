"""Makes one list of an image's objects from what was found in its overlapping windows.

Two windows saw the same object if their boxes agree on the pixels that both hold. Unlike plain IoU, that also
recognises the two halves of a cut object. Boxes so linked form a group, which becomes one box.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fastdet.inference.windows import Window
from fastdet.nn.boxes import Detections, is_filled

_MARGIN = 0.02
_AGREEMENT = 0.3
_COMPARISONS = 1 << 20  # of box with box at a time, which bounds the memory


def merge(found: Detections, windows: Sequence[Window], class_agnostic: bool) -> dict[str, Tensor]:
    """`found` has a row for each of `windows`, in the image's pixels. The last window is the whole image."""
    longest = max(1, int(found.counts.max()))
    boxes, scores, labels = (column[:, :longest] for column in found[:3])
    frames, pairs = boxes.new_tensor(windows), _neighbours(windows).to(boxes.device)
    sides = (frames[:, 2:] - frames[:, :2]).amax(1)
    cut = _cut_sides(boxes, frames, sides)
    usable = is_filled(found.counts, longest) & _suits_level(boxes, sides) & ~_slivers(boxes, cut, frames, sides, pairs)
    links = torch.cat(list(_links(boxes, scores * usable, labels * (not class_agnostic), frames, pairs)), 1)
    groups = _groups(links, usable.numel())
    rows = usable.flatten().nonzero()[:, 0]
    rows = rows[scores.flatten()[rows].argsort(descending=True, stable=True)]
    joined, leaders = _join(boxes.flatten(0, 1)[rows], cut.flatten(0, 1)[rows], groups[rows], len(groups))
    return {"boxes": joined, "scores": scores.flatten()[rows[leaders]], "labels": labels.flatten()[rows[leaders]]}


def _neighbours(windows: Sequence[Window]) -> Tensor:
    """`[P, 2]`: the windows that overlap, each pair once."""
    frames, pairs = np.array(windows), []
    for index, frame in enumerate(frames):
        meets = ((frames[:index, :2] < frame[2:]) & (frames[:index, 2:] > frame[:2])).all(1)
        pairs += [(other, index) for other in meets.nonzero()[0].tolist()]
    return torch.tensor(pairs, device="cpu")


def _outward(boxes: Tensor) -> Tensor:
    """Negates the left and the top, so that a larger value lies further out on every side."""
    return torch.cat([-boxes[..., :2], boxes[..., 2:]], -1)


def _cut_sides(boxes: Tensor, frames: Tensor, sides: Tensor) -> Tensor:
    """`[V, K, 4]`: where a box reaches a border of its window that is not the image's."""
    near = _outward(frames[:, None] - boxes) <= _MARGIN * sides[:, None, None]
    return near & (frames != frames[-1])[:, None]


def _suits_level(boxes: Tensor, sides: Tensor) -> Tensor:
    """A coarse view answers only for objects that are large in the level below, which sees the others better."""
    levels = torch.cat([sides.new_zeros(1), sides.unique()])
    return (boxes[..., 2:] - boxes[..., :2]).amax(-1) >= levels[torch.searchsorted(levels, sides) - 1, None] / 2


def _slivers(boxes: Tensor, cut: Tensor, frames: Tensor, sides: Tensor, pairs: Tensor) -> Tensor:
    """`[V, K]`: the cut boxes that a neighbour of the same level holds whole, with what lies beyond the cut."""
    pairs = pairs[sides[pairs[:, 0]] == sides[pairs[:, 1]]]
    votes = torch.zeros_like(cut[..., 0], dtype=torch.int32)
    for chunk in torch.cat([pairs, pairs.flip(1)]).split(max(1, _COMPARISONS // cut[0].numel())):
        own, other = chunk.T
        further = _outward(frames[other] - frames[own])[:, None]
        clear = _outward(frames[other, None] - boxes[own]) > _MARGIN * sides[own, None, None]
        votes.index_add_(0, own, ((clear | (further >= 0)).all(-1) & (cut[own] & clear).any(-1)).int())
    return votes > 0


def _links(boxes: Tensor, scores: Tensor, classes: Tensor, frames: Tensor, pairs: Tensor) -> Iterator[Tensor]:
    """`[2, L]` flat indices of the boxes that are each other's best match in a pair of windows."""
    length = boxes.shape[1]
    for chunk in pairs.split(max(1, _COMPARISONS // length**2)):
        first, second = chunk.T
        iou = _iou(_clipped(boxes[first], frames[second]), _clipped(boxes[second], frames[first]))
        agree = (iou > _AGREEMENT) & (classes[first, :, None] == classes[second, None])
        affinity = torch.where(agree, iou * scores[first, :, None] * scores[second, None], 0)
        strength, partners = affinity.max(2)
        mutual = affinity.argmax(1).gather(1, partners) == torch.arange(length, device=boxes.device)
        pair, row = (mutual & (strength > 0)).nonzero().T
        yield torch.stack([first[pair] * length + row, second[pair] * length + partners[pair, row]])


def _clipped(boxes: Tensor, frames: Tensor) -> Tensor:
    return boxes.clamp(frames[:, None, :2].repeat(1, 1, 2), frames[:, None, 2:].repeat(1, 1, 2))


def _iou(first: Tensor, second: Tensor) -> Tensor:
    a, b = first[:, :, None].unbind(-1), second[:, None].unbind(-1)
    width, height = ((a[axis + 2].minimum(b[axis + 2]) - a[axis].maximum(b[axis])).clamp_(min=0) for axis in (0, 1))
    common = width.mul_(height)
    return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)


def _groups(links: Tensor, count: int) -> Tensor:
    """For each of `count` boxes, the lowest index that a chain of `links` leads to."""
    groups = torch.arange(count, device=links.device)
    while not (ends := groups[links])[0].equal(ends[1]):
        groups.scatter_reduce_(0, links.flatten(), ends.flip(0).flatten(), "amin")
        groups = groups[groups]
    return groups


def _join(boxes: Tensor, cut: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each group's box, and the index of its best member. `boxes` and the results are best first.

    A side comes from the best member that is not cut there, or else from the one that reaches furthest.
    """
    ranks, members = torch.arange(len(boxes), device=boxes.device), groups[:, None].expand(-1, 4)

    def least(values: Tensor) -> Tensor:
        return values.new_zeros(count, 4).scatter_reduce_(0, members, values, "amin", include_self=False)[groups]

    leaders = least(ranks[:, None].expand(-1, 4))[:, 0] == ranks
    witnesses = least(ranks[:, None] + len(boxes) * cut)[leaders]
    furthest = _outward(-least(-_outward(boxes))[leaders])
    return torch.where(witnesses < len(boxes), boxes.gather(0, witnesses % max(1, len(boxes))), furthest), leaders
