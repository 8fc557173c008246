"""mmcv's ops, with mmcv's arguments and results."""

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.attention import attend
from fastdet.patching.changes import Change, Route
from fastdet.patching.mmdet import convolutions, stand_in
from fastdet.patching.mmdet.functions import Redirect


def changes(host: ModuleType) -> Iterator[Change]:
    nms, align = sys.modules["mmcv.ops.nms"], sys.modules["mmcv.ops.roi_align"]  # functions hide them in `host`
    attention = host.multi_scale_deform_attn
    yield Redirect(nms.NMSop, _nms)
    yield Route(nms, "soft_nms", ops.soft_nms)
    yield Route(nms, "batched_nms", _batched_nms)
    yield Redirect(align.RoIAlignFunction, _roi_align, align.roi_align)
    yield Redirect(host.focal_loss.SigmoidFocalLossFunction, _sigmoid_focal_loss, host.sigmoid_focal_loss)
    yield Redirect(attention.MultiScaleDeformableAttnFunction, _attention_function)
    yield Route(attention, "multi_scale_deformable_attn_pytorch", attend)
    if nms.ext_module is stand_in:
        yield from convolutions.changes(host)


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int, least: float, max_num: int) -> Tensor:
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    keep = ops.nms(boxes, scores, float(iou_threshold))
    if least > 0:
        keep = keep[scores[keep] > least]
    return keep[:max_num] if max_num > 0 else keep


def suppression_options(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """An `nms_cfg` as the arguments of `ops.multiclass_nms`. None unless it is plain suppression within each class."""
    options = dict(config or {})
    kind = options.pop("type", "nms")
    if getattr(kind, "__module__", None) == "mmcv.ops.nms":  # a config in pure Python gives the function itself
        kind = kind.__name__
    options.pop("split_thr", None)  # where mmcv starts to loop over the classes
    if options.pop("class_agnostic", False):
        return None
    if kind == "nms" and options.keys() == {"iou_threshold"}:
        return options | {"method": "hard"}
    if kind == "soft_nms" and options.keys() <= {"iou_threshold", "sigma", "min_score", "method"}:
        return {"iou_threshold": 0.3, "method": "linear"} | options
    return None


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, nms_cfg: Any, class_agnostic: bool) -> Any:
    options = suppression_options(nms_cfg)
    if options is None or class_agnostic or boxes.shape[-1] != 4:
        return NotImplemented  # which comes back through `nms` or `soft_nms`
    idxs = idxs.to(boxes.device)
    if options["method"] == "hard":
        keep = ops.batched_nms(boxes, scores, idxs, options["iou_threshold"])
        return torch.cat([boxes[keep], scores[keep, None]], 1), keep
    dets, keep = ops.soft_nms(boxes, scores, **options, idxs=idxs)
    return torch.cat([boxes[keep], dets[:, 4:]], 1), keep


def _roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    if pool_mode != "avg":
        return NotImplemented
    return ops.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, aligned).contiguous()


def _sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: Any = "mean",
) -> Tensor:
    if weight is not None:  # one for each class, which leaves the background's undefined
        return NotImplemented
    labels = as_labels(target, input)
    if reduction == "mean":  # over rows
        return ops.sigmoid_focal_loss(input, labels, alpha, gamma, "sum") / len(input)
    return ops.sigmoid_focal_loss(input, labels, alpha, gamma, reduction)


def as_labels(target: Tensor, logits: Tensor) -> Tensor:
    """mmcv's kernel takes any label that is no class for background."""
    classes = logits.shape[1]
    return target.masked_fill((target < 0) | (target > classes), classes)


def _attention_function(
    value: Tensor, shapes: Tensor, level_starts: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    return attend(value, shapes, locations, weights)
