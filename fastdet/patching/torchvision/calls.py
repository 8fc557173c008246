"""Suppression, pooling, overlaps and losses, as torchvision's detectors and their users call them."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.changes import Change, Route, covered

_OVERLAPS = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")


def changes(torchvision: ModuleType) -> Iterator[Change]:
    host = torchvision.ops
    yield Route(host, "nms", ops.nms)
    yield Route(host, "batched_nms", ops.batched_nms)
    yield Route(host, "roi_align", _roi_align)
    yield Route(host.poolers, "_multiscale_roi_align", _multiscale_roi_align)
    yield Route(host, "box_iou", _box_iou)
    for name in _OVERLAPS:
        yield Route(host, name, _overlap(getattr(ops, name)))
        yield Route(host, f"{name}_loss", _box_loss(getattr(ops, f"{name}_loss")))
    yield Route(host, "sigmoid_focal_loss", _focal_loss)
    yield Route(torchvision.models.detection.ssd.SSD, "postprocess_detections", _ssd_detections)


def _roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    return ops.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned).contiguous()


def _multiscale_roi_align(
    x_filtered: list[Tensor], boxes: list[Tensor], output_size: list[int], sampling_ratio: int, scales: Any, mapper: Any
) -> Tensor:
    if type(mapper).__name__ != "LevelMapper" or len(x_filtered) != mapper.k_max - mapper.k_min + 1:
        return NotImplemented  # its loop over the levels still reaches our roi_align
    strides, finest = [1 / scale for scale in scales], mapper.s0 * 2.0 ** (mapper.k_min - mapper.lvl0)
    return ops.multiscale_roi_align(
        x_filtered, boxes, output_size, strides, sampling_ratio=sampling_ratio, aligned=False, finest_scale=finest
    ).contiguous()


def _box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str) -> Tensor:
    return _overlap(ops.box_iou)(boxes1, boxes2, fmt=fmt) if fmt in ("xyxy", "xywh", "cxcywh") else NotImplemented


def _overlap(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(op)
    def overlap(boxes1: Tensor, boxes2: Tensor, **options: Any) -> Tensor:
        lists = all(boxes.dim() >= 2 and boxes.shape[-1] == 4 for boxes in (boxes1, boxes2))
        return op(boxes1, boxes2, **options) if lists else NotImplemented

    return overlap


def _box_loss(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda boxes1, boxes2, reduction, eps: op(*torch.broadcast_tensors(boxes1, boxes2), reduction, eps)


def _focal_loss(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: Any) -> Tensor:
    if targets.requires_grad or targets.shape != inputs.shape:
        return NotImplemented
    return ops.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction)


def _ssd_detections(
    self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: list[tuple[int, int]]
) -> list[dict[str, Tensor]]:
    from torchvision.ops import clip_boxes_to_image

    deltas, logits = head_outputs["bbox_regression"], head_outputs["cls_logits"]
    if not covered([deltas]) or deltas.requires_grad or logits.requires_grad:  # the original's results have gradients
        return NotImplemented
    images = zip(deltas, image_anchors, image_shapes, strict=True)
    boxes = [clip_boxes_to_image(self.box_coder.decode_single(own, anchors), shape) for own, anchors, shape in images]
    *padded, counts = ops.multiclass_nms(
        torch.stack(boxes),
        logits.softmax(-1)[..., 1:],
        score_threshold=self.score_thresh,
        iou_threshold=self.nms_thresh,
        max_detections=self.detections_per_img,
        top_k=self.topk_candidates,
    )
    return [
        {"boxes": boxes[:count], "scores": scores[:count], "labels": labels[:count] + 1}
        for boxes, scores, labels, count in zip(*padded, counts.tolist(), strict=True)
    ]
