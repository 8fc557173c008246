"""Makes one list of an image's objects from what was found in its overlapping windows.

Two windows saw the same object if their boxes agree on the pixels that both hold. Unlike plain IoU, that also
recognises the two halves of a cut object. Linked boxes make a group, and each group becomes one box. Before that, a
group loses the members that lie beyond where its most trusted member saw the object end. Only boxes of windows that
overlap are compared, so the work is in proportion to the image.

Below, `V` counts windows and `K` the boxes of each. `frames`, `[V, 4]`, are the windows as boxes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fastdet.inference.windows import Window
from fastdet.nn.boxes import Detections, has_area, is_filled, take_rows

# On mosaics of BCCD's validation split, AP50 stays within 0.005 for margins of 0.01 to 0.04 and IoUs of 0.3 to 0.7.
# An IoU of 0.2 costs 0.01, and one of 0.4 leaves more pieces of large objects behind.
_MARGIN = 0.02  # a box within this fraction of a window's side from its border may be cut
_AGREEMENT = 0.3
_PEER = 0.25  # the least share of a box's score that its peers have. From 0.1 to 0.5, AP50 moves by under 0.002
_LEAST_SHARE = 0.1  # of a coarse view's side. What is larger than a window of the level below has at least 1/8
_MIDDLE = 0.15  # how far other boxes may move a box's cut side inwards, as a fraction of its length
_ROUNDS = 2  # rounds of matching. The second pairs off runners-up, about 5% of the boxes; further ones add little
_COMPARISONS = 1 << 20  # the pairs of boxes that are compared at a time, which bounds the memory


def merge(found: Detections, windows: Sequence[Window], class_agnostic: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The objects' boxes, scores and labels, best first.

    `found` has a row for each of `windows`, in the image's pixels. The first is a tile, and the last the whole image.
    """
    length = max(1, int(found.counts.max()))
    boxes, scores, labels = (column[:, :length] for column in found[:3])
    frames, pairs = boxes.new_tensor(windows), _neighbours(windows).to(boxes.device)
    cut = (_room(boxes, frames) <= _MARGIN) & (frames != frames[-1])[:, None]
    usable = is_filled(found.counts, length) & _suits_level(boxes, frames) & ~_slivers(boxes, cut, frames, pairs)
    links = torch.cat(list(_links(boxes, scores * usable, labels * (not class_agnostic), frames, pairs)), 1)
    # A cut box shows only a part, and a coarse view places a side less exactly by the factor that it shrinks the image.
    trust = scores * torch.where(cut.any(-1), 0.5, 1) * (_side(frames[0]) / _side(frames))[:, None]
    links = (usable.flatten().cumsum(0) - 1)[links]
    boxes, scores, labels, cut, trust = (column[usable] for column in (boxes, scores, labels, cut, trust))
    while True:
        groups = _groups(links, scores).unique(return_inverse=True)[1]
        leaders = _best(scores[:, None], groups)[:, 0]
        peers = scores >= _PEER * scores[leaders][groups]
        anchors = _best(torch.where(peers, trust, -1)[:, None], groups)[:, 0]
        strays = peers & _lies_beyond(boxes, boxes[anchors][groups], cut[anchors][groups])
        if (kept := strays[links[0]] == strays[links[1]]).all():
            break
        links = links[:, kept]
    joined = _joined(boxes[anchors], boxes[peers], trust[peers], cut[peers], groups[peers])
    order = scores[leaders].argsort(descending=True, stable=True)
    return joined[order], scores[leaders[order]], labels[leaders[order]]


def _neighbours(windows: Sequence[Window]) -> Tensor:
    """`[P, 2]`: the windows that overlap, each pair once."""
    frames, pairs = np.array(windows), []
    for index, frame in enumerate(frames):
        meets = ((frames[:index, :2] < frame[2:]) & (frames[:index, 2:] > frame[:2])).all(1)
        pairs += [(other, index) for other in meets.nonzero()[0].tolist()]
    return torch.tensor(pairs, device="cpu")


def _side(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amax(-1)


def _outward(boxes: Tensor) -> Tensor:
    """Negates the left and the top, so that a larger value lies further out on every side."""
    return torch.cat([-boxes[..., :2], boxes[..., 2:]], -1)


def _room(boxes: Tensor, frames: Tensor) -> Tensor:
    """`[V, K, 4]`: how far each side of a box lies inside its frame, as a share of the frame's longer side."""
    return _outward(frames[:, None] - boxes) / _side(frames)[:, None, None]


def _suits_level(boxes: Tensor, frames: Tensor) -> Tensor:
    """`[V, K]`: all of a tile's boxes, and those of a coarse view that are large enough in it to be trusted."""
    sides = _side(frames)[:, None]
    return (sides == sides[0]) | (_side(boxes) >= _LEAST_SHARE * sides)


def _slivers(boxes: Tensor, cut: Tensor, frames: Tensor, pairs: Tensor) -> Tensor:
    """`[V, K]`: the cut boxes that a neighbour of the same level holds, along with what lies beyond the cut.

    They must be well inside it. Otherwise two boxes of an object that fills the overlap could each yield to the other.
    """
    pairs = pairs[_side(frames[pairs[:, 0]]) == _side(frames[pairs[:, 1]])]
    votes = torch.zeros_like(cut[..., 0], dtype=torch.int32)
    for chunk in torch.cat([pairs, pairs.flip(1)]).split(max(1, _COMPARISONS // cut[0].numel())):
        own, other = chunk.T
        inside = _room(boxes[own], frames[other]) > 2 * _MARGIN
        held = (inside | (_outward(frames[other] - frames[own]) >= 0)[:, None]).all(-1)
        votes.index_add_(0, own, (held & (cut[own] & inside).any(-1)).int())
    return votes > 0


def _links(boxes: Tensor, scores: Tensor, classes: Tensor, frames: Tensor, pairs: Tensor) -> Iterator[Tensor]:
    """`[2, L]` flat indices of the boxes that match in a pair of windows."""
    for chunk in pairs.split(max(1, _COMPARISONS // boxes.shape[1] ** 2)):
        (ours, our_boxes), (theirs, their_boxes) = (
            _seen_in(frames[other], own, boxes, scores) for own, other in (chunk.T, chunk.flip(1).T)
        )
        iou = _iou(our_boxes, their_boxes)
        agree = (iou > _AGREEMENT) & (classes.take(ours)[:, :, None] == classes.take(theirs)[:, None])
        affinity = torch.where(agree, iou * scores.take(ours)[:, :, None] * scores.take(theirs)[:, None], 0)
        pair, row, column = _matched(affinity).nonzero().T
        yield torch.stack([ours[pair, row], theirs[pair, column]])


def _matched(affinity: Tensor) -> Tensor:
    """Pairs off the rows and columns of each matrix that are each other's best, and then those of the rest."""
    matched = torch.zeros_like(affinity, dtype=torch.bool)
    for _ in range(_ROUNDS):
        best = [torch.zeros_like(matched).scatter_(dim, affinity.max(dim, True).indices, True) for dim in (1, 2)]
        matched |= best[0] & best[1] & (affinity > 0)
        affinity = affinity.masked_fill(matched.any(1, True) | matched.any(2, True), 0)
    return matched


def _seen_in(frames: Tensor, windows: Tensor, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The flat indices and the parts in `frames` of the boxes of `windows`. Most that lie outside are left out."""
    parts = boxes[windows].clamp(frames[:, None, :2].repeat(1, 1, 2), frames[:, None, 2:].repeat(1, 1, 2))
    seen = has_area(parts) & (scores[windows] > 0)
    rows = seen.byte().argsort(dim=1, descending=True, stable=True)[:, : max(1, int(seen.sum(1).max()))]
    return windows[:, None] * boxes.shape[1] + rows, take_rows(parts, rows)


def _iou(first: Tensor, second: Tensor) -> Tensor:
    a, b = first[:, :, None].unbind(-1), second[:, None].unbind(-1)
    width, height = ((a[axis + 2].minimum(b[axis + 2]) - a[axis].maximum(b[axis])).clamp_(min=0) for axis in (0, 1))
    common = width.mul_(height)
    return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)


def _groups(links: Tensor, scores: Tensor) -> Tensor:
    """A number for each box, shared by those of one object.

    Following every link would let a chain of faint boxes tie confident objects together. So each box joins only its
    best partner, and two such clusters merge only over a link whose boxes score at least `_PEER` times the best of each
    cluster.
    """
    ranked = scores.argsort(descending=True, stable=True)
    ranks, scores = ranked.argsort(), scores[ranked]
    links = ranks[links]
    heads = torch.arange(len(scores), device=scores.device).scatter_reduce_(0, links.amax(0), links.amin(0), "amin")
    while not heads.equal(further := heads[heads]):
        heads = further
    strong = scores[links].amin(0) >= _PEER * scores[heads[links]].amax(0)
    return _components(heads[links[:, strong]], len(scores))[heads][ranks]


def _components(links: Tensor, count: int) -> Tensor:
    """For each of `count` indices, the lowest that a chain of `links` leads to."""
    groups = torch.arange(count, device=links.device)
    while not (ends := groups[links])[0].equal(ends[1]):
        groups.scatter_reduce_(0, links.flatten(), ends.flip(0).flatten(), "amin")
        groups = groups[groups]
    return groups


def _lies_beyond(boxes: Tensor, anchors: Tensor, cut: Tensor) -> Tensor:
    """Whether each box is another object than its anchor, which ends at the sides where it is not `cut`."""
    within = _outward(torch.where(cut, _outward(boxes), _outward(boxes).minimum(_outward(anchors))))
    shared, whole = ((each[:, 2:] - each[:, :2]).clamp(min=0).prod(1) for each in (within, boxes))
    return shared < _AGREEMENT * whole


def _joined(anchors: Tensor, boxes: Tensor, trust: Tensor, cut: Tensor, groups: Tensor) -> Tensor:
    """Each group's box. A side comes from the most trusted member that is not cut there, or else the furthest out.

    It holds the middle of its anchor, the most trusted member of all, and so is never inverted.
    """
    witnesses = _best(torch.where(cut, -1, trust[:, None]), groups)
    sides = boxes.gather(0, torch.where(cut.gather(0, witnesses), _best(_outward(boxes), groups), witnesses))
    middles = anchors.lerp(anchors.roll(2, 1), _MIDDLE)
    return _outward(_outward(sides).maximum(_outward(middles)))


def _best(values: Tensor, groups: Tensor) -> Tensor:
    """`[G, C]`: for each group and each column of `values`, `[N, C]`, the first member with the greatest value."""
    order = values.argsort(dim=0, descending=True, stable=True)
    order = order.gather(0, groups[order].argsort(dim=0, stable=True))
    sizes = groups.bincount()
    return order[sizes.cumsum(0) - sizes]
