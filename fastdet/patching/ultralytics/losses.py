"""The assignment, class loss and box losses of YOLO's detection, segmentation and pose models, for a whole batch."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    Uncovered,
    require,
    require_eager,
    require_integer,
    require_method,
    require_number,
    require_skippable,
    require_tensor,
    same_under_autocast,
)
from fastdet.patching.padding import take, upload
from fastdet.patching.routes import Route

_LOSS = "ultralytics.utils.loss"
_ASSIGNER_METHODS = (
    "_forward",
    "get_pos_mask",
    "get_box_metrics",
    "pair_overlaps",
    "iou_calculation",
    "select_topk_candidates",
    "get_targets",
    "select_candidates_in_gts",
    "select_highest_overlaps",
)
_MAX_TOP_K = 32


def _covers(self: Any, preds: Any, batch: Any, **assign_kwargs: Any) -> None:
    require_eager()
    module, assigner = sys.modules[_LOSS], self.assigner
    require(not assign_kwargs, "the assigner has further arguments")
    require(type(assigner) is module.TaskAlignedAssigner, "the assigner is of another kind")
    require_method(self, module.v8DetectionLoss, "preprocess")
    require_skippable(assigner, module.TaskAlignedAssigner)
    require(vars(assigner).keys().isdisjoint(_ASSIGNER_METHODS), "the assigner has methods of its own")
    require_skippable(self.bbox_loss, module.BboxLoss)
    require(type(self.bce) is torch.nn.BCEWithLogitsLoss, "the class loss is of another kind")
    require(isinstance(preds, Mapping) and isinstance(batch, Mapping), "preds or batch is not a mapping")
    levels, scores = preds["feats"], preds["scores"]
    require(isinstance(levels, list) and len(levels) == len(self.stride), "the levels are not a list of maps")
    dtypes = (torch.float32, *same_under_autocast(scores)) if torch.float32 in same_under_autocast(scores) else ()
    for level in levels:
        require_tensor("each of feats", level, (None,) * 4, dtypes)
    points = sum(level.shape[2] * level.shape[3] for level in levels)
    require_tensor("scores", scores, (None, assigner.num_classes, points), dtypes)
    require_tensor("boxes", preds["boxes"], (len(scores), 4 * self.reg_max, points), dtypes)
    require_tensor("bboxes", batch["bboxes"], (None, 4), (torch.float32,))
    objects = len(batch["bboxes"])
    require(objects > 0 and scores.numel() > 0, "there are no objects")
    require(not batch["bboxes"].requires_grad, "the true boxes need a gradient")
    for name in ("batch_idx", "cls"):
        require_tensor(name, batch[name], (objects, *[1] * (batch[name].dim() > 1)), (torch.float32, torch.int64))
    require(scores.device == self.device and assigner.eps == 1e-9, "the loss has another device or eps")
    require_integer("topk", assigner.topk, 1, min(_MAX_TOP_K, points))
    require_integer("topk2", assigner.topk2, 1, min(_MAX_TOP_K, points))
    for name in ("alpha", "beta", "stride_val"):
        require_number(name, getattr(assigner, name), 1e-3)


def _losses(self: Any, preds: Mapping[str, Any], batch: Mapping[str, Tensor], **_: Any) -> Any:
    """Waits once, to read the objects and the strides. The host lays them out, so the device has few launches."""
    logits, levels, assigner = preds["scores"], preds["feats"], self.assigner
    images, classes, point_count = logits.shape
    parts = [self.stride.to(batch["bboxes"].device), batch["batch_idx"], batch["cls"], batch["bboxes"].T]
    strides, objects = np.split(torch.cat([part.flatten() for part in parts]).cpu().numpy(), [len(levels)])
    size = np.tile(np.array(levels[0].shape[:1:-1], np.float32) * strides[0], 2)  # width, height, width, height
    padded = _padded(objects.reshape(6, -1), images, classes, size)
    if padded is None:
        return Uncovered("the objects are not in the order of their images, or a label or a box is not valid")
    gt_boxes, gt_labels, gt_counts = (upload(each, logits.device) for each in padded)
    cells, cell_size = (upload(each, logits.device).to(levels[0].dtype) for each in _grid(levels, strides))

    distances = preds["boxes"].mT.contiguous()
    boxes = self.bbox_decode(cells, distances)
    matches, quality = ops.task_aligned_assign(
        logits.detach().sigmoid().mT,
        boxes.detach() * cell_size,
        cells * cell_size,
        gt_boxes,
        gt_labels,
        gt_counts,
        top_k=assigner.topk,
        alpha=assigner.alpha,
        beta=assigner.beta,
        min_size=assigner.stride_val,
        keep=None if assigner.topk2 == assigner.topk else assigner.topk2,
    )
    gt_rows = matches.clamp(min=0)
    true_boxes = take(gt_boxes, gt_rows)
    targets = torch.zeros_like(logits).scatter_(1, take(gt_labels, gt_rows)[:, None], quality[:, None].to(logits.dtype))
    class_loss = self.bce(logits.mT, targets.mT)
    class_loss = class_loss if self.class_weights is None else class_loss * self.class_weights

    # No image has more positives than its boxes have claims, so these rows hold them all.
    weight, rows = quality.topk(min(point_count, gt_boxes.shape[1] * assigner.topk), sorted=False)
    at, step = cells[rows], cell_size[rows]
    wanted = take(true_boxes, rows) / step
    box_loss = ops.complete_box_iou_loss(take(boxes, rows), wanted, "sum", weight=weight)
    sides = torch.cat([at - wanted[..., :2], wanted[..., 2:] - at], -1)
    if distribution_loss := self.bbox_loss.dfl_loss:
        side_loss = distribution_loss(take(distances, rows).view(-1, self.reg_max), sides.view(-1, 4))
    else:
        side_loss = ((take(distances, rows) - sides).abs() * step / upload(size, logits.device)).mean(-1)

    sums = torch.stack([box_loss, class_loss.sum(), (side_loss.view_as(weight) * weight).sum()])
    gains = upload(np.array([self.hyp.box, self.hyp.cls, self.hyp.dfl], np.float32), logits.device)
    losses = sums / quality.sum().clamp(min=1) * gains
    assigned = matches >= 0, gt_rows, true_boxes, cells, cell_size
    return assigned, losses, dict(zip(self.loss_names, losses.detach(), strict=False))  # heirs have more names


def _padded(objects: np.ndarray, images: int, classes: int, size: np.ndarray) -> Sequence[np.ndarray] | None:
    """Corners in pixels, labels and counts, from the rows `image, class, cx, cy, w, h` of `objects`."""
    is_listed = (objects[:2] >= 0).all() and objects[0].max() < images and objects[1].max() < classes
    if not (is_listed and (np.diff(objects[0]) >= 0).all() and np.isfinite(objects).all()):
        return None
    centres, sides = np.split(objects[2:].T * size, 2, axis=1)
    corners = np.concatenate([centres - sides / 2, centres + sides / 2], 1)
    if not ((corners.sum(1) > 0).all() and (sides >= 0).all()):  # the original takes a box of sum 0 for padding
        return None
    counts = np.bincount(objects[0].astype(np.int64), minlength=images)
    is_real = np.arange(counts.max()) < counts[:, None]
    boxes, labels = np.zeros((*is_real.shape, 4), np.float32), np.zeros(is_real.shape, np.int64)
    boxes[is_real], labels[is_real] = corners, objects[1]
    return boxes, labels, counts


def _grid(levels: Sequence[Tensor], strides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centres `[P, 2]` of all levels' cells, in cells, and their sizes `[P, 1]` in pixels."""
    cells = [np.indices(level.shape[2:], np.float32)[::-1].reshape(2, -1).T + 0.5 for level in levels]
    return np.ascontiguousarray(np.concatenate(cells)), strides.repeat([len(each) for each in cells])[:, None]


ROUTES = [
    Route(
        f"{_LOSS}:v8DetectionLoss.get_assigned_targets_and_loss",
        _covers,
        _losses,
        [
            ":v8DetectionLoss.preprocess",
            ":BboxLoss.forward",
            *(f":TaskAlignedAssigner.{name}" for name in ("forward", *_ASSIGNER_METHODS)),
            *(f":{name}" for name in ("make_anchors", "bbox2dist", "bbox_iou", "xywh2xyxy")),
            *(f"ultralytics.utils.tal:{name}" for name in ("bbox_iou", "xywh2xyxy", "xyxy2xywh")),
            "ultralytics.utils.ops:empty_like",
        ],
        lambda: hasattr(sys.modules[_LOSS].v8DetectionLoss, "get_assigned_targets_and_loss"),  # new in 8.4
    )
]
