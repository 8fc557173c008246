"""Rotated boxes: overlaps, suppression and RoIAlign."""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from cases.losses import with_gradients
from fastdet import ops
from fastdet.ops import reference
from harness.case import LAYOUTS, Backward, Case, Setting, Work, in_fp32, size_in_bytes
from harness.checks import check_close, check_same_indices
from harness.inputs import clustered_rotated_boxes, distinct_scores, spread_rotated_boxes
from harness.results import OURS
from harness.targets import Target

SIDE, STRIDE, CHANNELS, BINS, RATIO = 1024, 8, 256, 7, 2


def mmcv(name: str, *arguments: Any) -> Any:
    return getattr(import_module("mmcv.ops"), name)(*arguments)


def polygon_iou(setting: Setting) -> Work:
    lists = [spread_rotated_boxes(setting.scaled(count), SIDE).to(setting.device) for count in (256, 65_536)]
    moved = size_in_bytes(*lists) + 4 * len(lists[0]) * len(lists[1])
    work = Work(setting, f"{len(lists[0])} × {len(lists[1]):,} boxes", partial(check_close, tolerance=1e-2), moved)
    work.add(OURS, partial(ops.box_iou_rotated, *lists))
    work.add("mmcv", partial(mmcv, "box_iou_rotated", *lists))
    work.add("eager", lambda: torch.cat([reference.box_iou_rotated(rows, lists[1]) for rows in lists[0].split(4)]))
    if hasattr(torch.ops.torchvision, "box_iou_rotated"):
        in_degrees = [boxes * boxes.new_tensor([1, 1, 1, 1, -180 / math.pi]) for boxes in lists]
        work.add("torchvision", partial(torchvision.ops.box_iou, *in_degrees, fmt="cxcywhr"))
    return work


def probiou_loss(setting: Setting) -> Work:
    truth = spread_rotated_boxes(setting.scaled(20_000), SIDE).to(setting.device)
    predicted = (truth + torch.randn_like(truth) * truth.new_tensor([2, 2, 1, 1, 0.1])).requires_grad_()
    work = Work(setting, f"{len(truth):,} pairs", partial(check_close, tolerance=1e-4))
    for library, loss in ((OURS, ops.probiou_loss), ("eager", reference.probiou_loss)):
        work.add(library, partial(with_gradients, partial(loss, reduction="sum"), [predicted], truth))
    return work


def suppression(setting: Setting) -> Work:
    boxes = clustered_rotated_boxes(setting.scaled(5000), SIDE).to(setting.device)
    arguments = boxes, distinct_scores(len(boxes)).to(setting.device), 0.5
    work = Work(setting, f"{len(boxes):,} clustered boxes, IoU 0.5", partial(check_same_indices, slack=0.005))
    work.add(OURS, partial(ops.nms_rotated, *arguments))
    work.add("mmcv", lambda: mmcv("nms_rotated", *arguments)[1])
    work.add("eager", partial(reference.nms_rotated, *arguments))
    return work


def batch_suppression(setting: Setting) -> Work:
    images, rows, classes = 4, setting.scaled(21_504), 15  # YOLO's anchors at 1,024 pixels, and DOTA's classes
    boxes = torch.stack([clustered_rotated_boxes(rows, SIDE) for _ in range(images)]).to(setting.device)
    scores = distinct_scores(images * rows * classes).view(images, rows, classes).to(setting.device)
    options: dict[str, Any] = {"score_threshold": 0.99, "iou_threshold": 0.5, "max_detections": 300}

    def by_class() -> Tensor:
        best = torch.zeros(images, options["max_detections"], device=setting.device)
        for image in range(images):
            kept = []
            for own in scores[image].T:
                passes = own > options["score_threshold"]
                kept.append(mmcv("nms_rotated", boxes[image, passes], own[passes], options["iou_threshold"])[0][:, -1])
            found = torch.cat(kept).sort(descending=True).values[: best.shape[1]]
            best[image, : len(found)] = found
        return best

    work = Work(setting, f"{images} × {rows:,} boxes × {classes} classes", partial(check_close, tolerance=1e-4))
    work.add(OURS, lambda: ops.multiclass_nms_rotated(boxes, scores, **options)[1])
    work.add("mmcv", by_class)
    work.add("eager", lambda: reference.multiclass_nms_rotated(boxes, scores, **options)[1])
    return work


def sampled_grid(features: Tensor, rois: Tensor, bins: int, scale: float, ratio: int, aligned: bool) -> Tensor:
    """Rotated RoIAlign of one square image by `grid_sample`, which sees the RoIs' grids one below another."""
    side, count = features.shape[-1], bins * ratio
    x, y, width, height = (rois[:, 1:5, None, None] * scale).unbind(1)
    steps, angle = (torch.arange(count, device=rois.device) + 0.5) / count - 0.5, rois[:, 5, None, None]
    u, v = width * steps, height * steps[:, None]
    points = torch.stack([x + u * angle.cos() - v * angle.sin(), y + u * angle.sin() + v * angle.cos()], dim=-1)
    points = (points - 0.5 * aligned).flatten(0, 1)[None]
    grid = (points * (2 / (side - 1)) - 1).to(features.dtype)
    samples = F.grid_sample(features, grid, padding_mode="border", align_corners=True)
    pooled = F.avg_pool2d(samples * ((points >= -1) & (points <= side)).all(-1), ratio)
    return pooled.view(-1, len(rois), bins, bins).transpose(0, 1)


def roi_align(setting: Setting, backward: bool) -> Work:
    rois = F.pad(clustered_rotated_boxes(setting.scaled(1000), SIDE), (1, 0)).to(setting.device)
    features = setting.features(1, CHANNELS, SIDE // STRIDE, SIDE // STRIDE)
    grad = setting.features(len(rois), CHANNELS, BINS, BINS)
    size = f"{len(rois):,} RoIs, {'×'.join(map(str, features.shape[1:]))}, 7×7, ratio {RATIO}"
    work = Work(setting, size, partial(check_close, tolerance=setting.tolerance), size_in_bytes(features, grad))

    def theirs(features: Tensor, rois: Tensor, *options: Any) -> Tensor:
        return mmcv("roi_align_rotated", features, rois.to(features.dtype), *options, True)  # which is clockwise

    def add(library: str, layout: str, align: Callable[..., Tensor]) -> None:
        leaf = features.detach().to(memory_format=LAYOUTS[layout]).requires_grad_(backward)
        forward = partial(align, leaf, rois, BINS, 1 / STRIDE, RATIO, True)
        work.add(library, Backward(forward, [leaf], grad) if backward else forward, layout)

    for layout in LAYOUTS:
        add(OURS, layout, ops.roi_align_rotated)
    add("mmcv", "NCHW", theirs)
    add("eager", "NCHW", sampled_grid)
    return work


def mmcv_by(ratio: float) -> list[Target]:
    return [Target("mmcv", ratio)]


CASES = [
    *in_fp32(
        Case("box_iou_rotated", "Rotated IoU", polygon_iou, [*mmcv_by(20), Target("torchvision", 20)], mmcv_by(3)),
        Case("probiou_loss", "ProbIoU loss both ways", probiou_loss),
        Case("nms_rotated", "Rotated NMS", suppression, mmcv_by(20), mmcv_by(5)),
        Case("multiclass_nms_rotated", "Rotated multi-class NMS", batch_suppression),
    ),
    Case("roi_align_rotated", "Rotated RoIAlign forward", partial(roi_align, backward=False), mmcv_by(10), mmcv_by(2)),
    Case(
        "roi_align_rotated_backward",
        "Rotated RoIAlign backward",
        partial(roi_align, backward=True),
        mmcv_by(10),
        mmcv_by(1),
    ),
]
