"""MMDetection's layers that have a faster implementation than their calls of mmcv's ops."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.patching.changes import Repair
from fastdet.patching.coverage import (
    FLOATS,
    FULL,
    Uncovered,
    is_autocast,
    require,
    require_eager,
    require_method,
    require_number,
    require_row_major,
    require_skippable,
    require_tensor,
)
from fastdet.patching.layouts import require_hidden_layout
from fastdet.patching.mmdet.functions import as_labels
from fastdet.patching.pooling import require_bins, require_maps
from fastdet.patching.routes import Route

_EXTRACTOR = "mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor"
_ROI_ALIGN = "mmcv.ops.roi_align"
_SSD = "mmdet.models.dense_heads.ssd_head"


def _covers_extractor(self: Any, feats: Any, rois: Any, roi_scale_factor: Any) -> None:
    """In half precision the original rounds the RoIs and their areas, which changes their levels."""
    require(roi_scale_factor is None, "roi_scale_factor is set")
    require_maps(feats, FULL)
    require_tensor("rois", rois, (None, 5), FLOATS)
    require(len(self.roi_layers) >= len(feats), "there are more levels than layers")
    require(self.out_channels == feats[0].shape[1], "out_channels is not the number of channels")
    require(len(feats) > 1 or rois.shape[0] > 0, "there are no RoIs")
    require_number("finest_scale", self.finest_scale, 1e-30)
    require_method(self, sys.modules[_EXTRACTOR].SingleRoIExtractor, "map_roi_levels")
    layers, kind = list(self.roi_layers)[: len(feats)], sys.modules[_ROI_ALIGN].RoIAlign
    for layer in layers:
        require(isinstance(layer, kind), "a layer is not mmcv's RoIAlign")
        require_skippable(layer, kind)
        require(layer.pool_mode == "avg" and not layer.use_torchvision, "pool_mode or use_torchvision is set")
        require_bins(layer.output_size, [layer.spatial_scale], layer.sampling_ratio, layer.aligned)
        require(_sampling(layer) == _sampling(layers[0]), "the layers sample differently")


def _sampling(layer: Any) -> tuple[Any, ...]:
    return layer.output_size, layer.sampling_ratio, layer.aligned


def _extract_rois(self: Any, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: None) -> Tensor:
    layers = list(self.roi_layers)[: len(feats)]
    size, ratio, aligned = _sampling(layers[0])
    strides = [1 / layer.spatial_scale for layer in layers]
    return ops.multiscale_roi_align(
        feats, rois, size, strides, sampling_ratio=ratio, aligned=aligned, finest_scale=self.finest_scale
    ).contiguous()


def _covers_mask_head(self: Any, x: Any) -> None:
    require(self.upsample_method == "deconv", "the upsampling is not a deconvolution")
    require_hidden_layout(self, x, ("torch.nn.modules.", "mmcv.cnn.bricks.", "mmengine.model.", "mmdet.models.losses."))


def _mask_head(self: Any, x: Tensor) -> Tensor:
    """On a CPU its layers take a third less time in channels_last, at 100 detections."""
    x = x.contiguous(memory_format=torch.channels_last)
    for layer in [*self.convs, self.upsample, self.relu, self.conv_logits]:
        x = layer(x)
    return x.contiguous()


def _covers_focal_loss(
    self: Any, pred: Any, target: Any, weight: Any, avg_factor: Any, reduction_override: Any
) -> None:
    """Only the usual case, labels and a weight for each row, which needs neither a one-hot tensor nor a second pass."""
    require(self.use_sigmoid and not self.activated, "the predictions are not logits")
    reduction = self.reduction if reduction_override is None else reduction_override
    require(reduction == "mean" and avg_factor is not None, "it is not a mean with an avg_factor")
    require_tensor("pred", pred, (None, None), FLOATS)
    require(pred.dtype in FULL or is_autocast(pred), "pred is in half precision, without autocast")
    require(pred.numel() > 0, "pred is empty")
    require_tensor("target", target, pred.shape[:1], (torch.int64,))
    if weight is not None:
        require_tensor("weight", weight, pred.shape[:1], (torch.promote_types(pred.dtype, torch.float32),))
        require(not weight.requires_grad, "weight needs a gradient")
    require_number("gamma", self.gamma, 0)
    require_number("alpha", self.alpha, 0, 1)
    if pred.is_cpu:
        require_eager()


def _focal_loss(self: Any, pred: Tensor, target: Tensor, weight: Any, avg_factor: Any, reduction_override: Any) -> Any:
    labels = as_labels(target, pred)
    if pred.is_cpu and not torch.equal(labels, target):  # an error there, and background on a GPU
        return Uncovered("a label is out of range")
    loss = ops.sigmoid_focal_loss(pred, labels, self.alpha, self.gamma, "sum", weight=weight)
    return self.loss_weight * (loss / (avg_factor + torch.finfo(torch.float32).eps))


def _covers_overlaps(bboxes1: Any, bboxes2: Any, mode: Any, is_aligned: Any, eps: Any) -> None:
    """The IoU of all pairs, as the assigners want it."""
    require(mode == "iou" and not is_aligned, "it is not the IoU of all pairs")
    require_number("eps", eps, 1e-6, 1e-6)
    require_tensor("bboxes1", bboxes1, (..., None, 4), FULL)
    require_tensor("bboxes2", bboxes2, (*bboxes1.shape[:-2], None, 4), (bboxes1.dtype,))
    for name, boxes in (("bboxes1", bboxes1), ("bboxes2", bboxes2)):
        require(boxes.numel() > 0, f"{name} is empty")
        require_row_major(name, boxes)


class _ChildOrNone:
    """`loss_cls` for a head that may lack it. A head can still set its own."""

    def __get__(self, head: nn.Module | None, owner: type) -> Any:
        return self if head is None else dict(head.named_children()).get("loss_cls")


@contextlib.contextmanager
def _ssd_loss_attribute() -> Iterator[None]:
    """Prediction looks at every dense head's `loss_cls`, and SSD's has none."""
    head = sys.modules[_SSD].SSDHead
    head.loss_cls = _ChildOrNone()
    try:
        yield
    finally:
        del head.loss_cls


CHANGES = [
    Route(
        f"{_EXTRACTOR}:SingleRoIExtractor.forward",
        _covers_extractor,
        _extract_rois,
        [
            ":SingleRoIExtractor.map_roi_levels",
            *(
                f"{_ROI_ALIGN}:{name}"
                for name in ("RoIAlign.forward", "roi_align.__self__.forward", "roi_align.__self__.backward")
            ),
        ],
    ),
    Route("mmdet.models.roi_heads.mask_heads.fcn_mask_head:FCNMaskHead.forward", _covers_mask_head, _mask_head),
    Route(
        "mmdet.models.losses.focal_loss:FocalLoss.forward",
        _covers_focal_loss,
        _focal_loss,
        [
            ":py_sigmoid_focal_loss",
            ":sigmoid_focal_loss",
            ":weight_reduce_loss",
            ":_sigmoid_focal_loss.__self__.forward",
            ":_sigmoid_focal_loss.__self__.backward",
        ],
    ),
    Route(
        "mmdet.structures.bbox:bbox_overlaps",
        _covers_overlaps,
        lambda bboxes1, bboxes2, **usual: ops.box_iou(bboxes1, bboxes2),
        ["mmdet.structures.bbox.bbox_overlaps:fp16_clamp"],
    ),
    Repair(f"{_SSD}.SSDHead.loss_cls", _SSD, _ssd_loss_attribute),
]
