"""The pairwise overlaps."""

from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

from cases.losses import with_gradients
from fastdet import ops
from harness import inputs
from harness.case import COMPILED, Case, Setting, Work, compiled, in_fp32, size_in_bytes
from harness.checks import check_close
from harness.results import COPY, FLOOR, OURS
from harness.targets import Target

QUERIES, OBJECTS = 14_400, 300  # DETR's matcher at batch 16


def weighted_sum(overlap: Callable[..., Tensor], boxes1: Tensor, boxes2: Tensor, weights: Tensor) -> Tensor:
    return overlap(boxes1, boxes2).flatten() @ weights.flatten()


def pairwise(setting: Setting, name: str, backward: bool = False) -> Work:
    counts = setting.scaled(QUERIES), OBJECTS
    lists = [inputs.object_boxes(count, 800, 1344).to(setting.device).requires_grad_(backward) for count in counts]
    pairs = torch.rand(counts, device=setting.device)
    moved = size_in_bytes(*lists, pairs) * (2 if backward else 1)
    work = Work(setting, f"{counts[0]:,} × {OBJECTS} boxes", partial(check_close, tolerance=1e-4), moved)
    theirs = getattr(torchvision.ops, name)
    for library, overlap in ((OURS, getattr(ops, name)), ("torchvision", theirs), (COMPILED, compiled(theirs))):
        both_ways = partial(with_gradients, partial(weighted_sum, overlap), lists, pairs)
        work.add(library, both_ways if backward else partial(overlap, *lists))
    if not backward:
        work.add(COPY, pairs.clone)
    return work


TITLES = {"box_iou": "IoU", "generalized_box_iou": "GIoU", "distance_box_iou": "DIoU", "complete_box_iou": "CIoU"}
CPU = [Target("torchvision", 10), Target(COPY, 1, measure="peak_mib")]

CASES = in_fp32(
    *(
        Case(name, f"Pairwise {title}", partial(pairwise, name=name), CPU, [Target(FLOOR, 0.7)])
        for name, title in TITLES.items()
    ),
    Case("box_iou_backward", "Pairwise GIoU both ways", partial(pairwise, name="generalized_box_iou", backward=True)),
)
