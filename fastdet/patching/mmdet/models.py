"""MMDetection's layers that have a faster form than their calls of mmcv's ops."""

import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.changes import Change, Route, Swap
from fastdet.patching.mmdet.mmcv_ops import as_labels, suppression_options

MAX_LEVELS = 8  # of `ops.multiscale_roi_align`


def changes(models: ModuleType) -> Iterator[Change]:
    yield Route(models.layers, "multiclass_nms", _multiclass_nms)
    yield Route(models.SingleRoIExtractor, "forward", _extract_rois)
    yield Route(models.FCNMaskHead, "forward", _mask_head)
    yield Route(models.FocalLoss, "forward", _focal_loss)
    yield Route(sys.modules["mmdet.structures.bbox"], "bbox_overlaps", _overlaps)
    # Prediction looks at every dense head's `loss_cls`, and SSD's has none.
    yield Swap(models.SSDHead, "loss_cls", property(lambda head: head._modules.get("loss_cls")))


def _multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float,
    nms_cfg: Any,
    max_num: int,
    score_factors: Tensor | None,
    return_inds: bool,
    box_dim: int,
) -> Any:
    options = suppression_options(nms_cfg)
    wants_gradient = torch.is_grad_enabled() and (multi_bboxes.requires_grad or multi_scores.requires_grad)
    if options is None or max_num <= 0 or score_factors is not None or return_inds or box_dim != 4 or wants_gradient:
        return NotImplemented  # which comes back through `batched_nms`
    boxes = multi_bboxes.unflatten(1, (-1, 4)) if multi_bboxes.shape[1] > 4 else multi_bboxes
    *padded, counts = ops.multiclass_nms(
        boxes[None], multi_scores[None, :, :-1], score_threshold=score_thr, max_detections=max_num, **options
    )
    count = int(counts)
    boxes, scores, labels = (each[0, :count] for each in padded)
    return torch.cat([boxes, scores[:, None]], 1), labels


def _extract_rois(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None) -> Tensor:
    from mmcv.ops import RoIAlign
    from mmdet.models import SingleRoIExtractor

    layers = list(self.roi_layers)[: len(feats)]
    plain = (
        roi_scale_factor is None
        and type(self).map_roi_levels is SingleRoIExtractor.map_roi_levels
        and len(layers) == len(feats) <= MAX_LEVELS
        and all(type(layer) is RoIAlign and layer.pool_mode == "avg" for layer in layers)
        and len({(tuple(layer.output_size), layer.sampling_ratio, layer.aligned) for layer in layers}) == 1
    )
    if not plain:
        return NotImplemented  # which comes back through each level's `roi_align`
    return ops.multiscale_roi_align(
        feats,
        rois,
        layers[0].output_size,
        [1 / layer.spatial_scale for layer in layers],
        sampling_ratio=layers[0].sampling_ratio,
        aligned=layers[0].aligned,
        finest_scale=self.finest_scale,
    ).contiguous()


def _mask_head(self: Any, x: Tensor) -> Tensor:
    """On a CPU its layers take a third less time in channels_last, at 100 detections. mmcv's own layers need NCHW."""
    from mmdet.models import FCNMaskHead

    plain = self.conv_cfg is None and self.upsample_method == "deconv" and x.is_cpu and not self.training
    if not plain or x.is_contiguous(memory_format=torch.channels_last):
        return NotImplemented
    return FCNMaskHead.forward(self, x.contiguous(memory_format=torch.channels_last)).contiguous()


def _focal_loss(
    self: Any, pred: Tensor, target: Tensor, weight: Tensor | None, avg_factor: Any, reduction_override: str | None
) -> Tensor:
    """Only the usual case, labels and a weight for each row, which needs neither a one-hot tensor nor a second pass."""
    rows = pred.shape[:1]
    if self.activated or pred.dim() != 2 or target.shape != rows or (weight is not None and weight.shape != rows):
        return NotImplemented
    if (reduction_override or self.reduction) != "mean" or avg_factor is None:
        return NotImplemented
    labels = as_labels(target, pred)
    if pred.is_cpu and not torch.equal(labels, target):  # an error there, and background on a GPU
        return NotImplemented
    loss = ops.sigmoid_focal_loss(pred, labels, self.alpha, self.gamma, "sum", weight=weight)
    return self.loss_weight * (loss / (avg_factor + torch.finfo(torch.float32).eps))


def _overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, is_aligned: bool, eps: float) -> Tensor:
    """The IoU of all pairs, as the assigners want it."""
    usual = mode == "iou" and not is_aligned and eps == 1e-6 and bboxes1.dtype == bboxes2.dtype == torch.float32
    if not usual or bboxes1.shape[:-2] != bboxes2.shape[:-2] or not (bboxes1.numel() and bboxes2.numel()):
        return NotImplemented
    return ops.box_iou(bboxes1, bboxes2)
