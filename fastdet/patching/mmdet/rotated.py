"""mmcv's ops on rotated boxes. Its `clockwise` angles are fastdet's, and the others are their negatives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import FULL, INTEGERS, MAX_BOXES, require, require_number, require_tensor
from fastdet.patching.mmdet.extension import is_lite, taken
from fastdet.patching.mmdet.functions import both_passes, pair
from fastdet.patching.pooling import require_bins, require_maps
from fastdet.patching.rotated import as_clipped
from fastdet.patching.routes import Route

_MAX_BINS = 1024  # of `ops.roi_align_rotated`, along one side


def _require_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        require(isinstance(flag, bool), f"{name} is not a bool")


def _covers_overlaps(bboxes1: Any, bboxes2: Any, mode: Any, aligned: Any, clockwise: Any) -> None:
    require(mode in ("iou", "iof"), "mode is unknown")
    _require_flags(aligned=aligned, clockwise=clockwise)
    require_tensor("bboxes1", bboxes1, (None, 5), taken(torch.float32))
    require_tensor("bboxes2", bboxes2, bboxes1.shape if aligned else (None, 5), (bboxes1.dtype,))


def _overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    first, second = (as_clipped(boxes, 1 if clockwise else -1) for boxes in (bboxes1, bboxes2))
    overlaps = ops.box_iou_rotated(first, second, aligned=aligned)
    if mode == "iof":  # the shared area is IoU / (1 + IoU) of the sum of the areas
        own, other = (boxes[:, 2:4].to(overlaps.dtype).prod(1) for boxes in (first, second))
        own = own if aligned else own[:, None]
        overlaps = overlaps.where(overlaps == 0, overlaps / (1 + overlaps) * (1 + other / own))
    return overlaps.to(bboxes1.dtype)


def _covers_nms(dets: Any, scores: Any, iou_threshold: Any, labels: Any, clockwise: Any) -> None:
    require_tensor("dets", dets, (None, 5), taken(*FULL))
    require_tensor("scores", scores, dets.shape[:1], taken(dets.dtype))
    require(dets.shape[0] > 0, "there are no boxes")
    require(torch.compiler.is_dynamo_compiling() or len(dets) <= MAX_BOXES, "there are too many boxes")
    require_number("iou_threshold", iou_threshold, 0)
    _require_flags(clockwise=clockwise)
    if labels is not None:
        require_tensor("labels", labels, dets.shape[:1], (*INTEGERS, dets.dtype))


@torch.compiler.assume_constant_result
def _just_below(threshold: float, is_fp64: bool) -> float:
    """mmcv rounds its threshold to fp32, and then compares in the precision of the boxes."""
    rounded = np.float32(threshold)
    return math.nextafter(rounded, -1) if is_fp64 else float(np.nextafter(rounded, np.float32(-1)))


def _nms(dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None, clockwise: bool) -> Any:
    """mmcv's kernels for a CPU and for CUDA both ignore `labels`."""
    if dets.is_cpu and not is_lite():  # that kernel also removes a box whose IoU equals the threshold
        iou_threshold = _just_below(iou_threshold, dets.dtype == torch.float64)
    keep = ops.nms_rotated(as_clipped(dets, 1 if clockwise else -1), scores, iou_threshold)
    return torch.cat([dets[keep], scores[keep, None]], 1), keep


def _covers_roi_align(
    ctx: Any,
    input: Any,
    rois: Any,
    output_size: Any,
    spatial_scale: Any,
    sampling_ratio: Any,
    aligned: Any,
    clockwise: Any,
) -> None:
    require_maps([input], taken(*FULL, torch.float16))
    require_tensor("rois", rois, (None, 6), taken(input.dtype))
    require_bins(output_size, [spatial_scale], sampling_ratio, aligned)
    require(max(pair(output_size)) <= _MAX_BINS, "output_size is out of range")
    _require_flags(clockwise=clockwise)


def _turned(rois: Tensor, clockwise: bool) -> Tensor:
    return rois if clockwise else torch.cat([rois[:, :5], -rois[:, 5:]], 1)


def _roi_align(
    ctx: Any,
    input: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    ctx.output_size, ctx.spatial_scale, ctx.sampling_ratio = pair(output_size), spatial_scale, sampling_ratio
    ctx.aligned, ctx.clockwise, ctx.feature_size, ctx.fastdet = aligned, clockwise, input.size(), None
    ctx.save_for_backward(rois)
    options = output_size, spatial_scale, sampling_ratio, aligned
    return ops.roi_align_rotated(input, _turned(rois, clockwise), *options).contiguous()


def _roi_align_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.needs_input_grad[0]:
        return (None,) * 7
    batch, _, height, width = ctx.feature_size
    options = ctx.spatial_scale, batch, height, width, ctx.sampling_ratio, ctx.aligned, False
    rois = _turned(ctx.saved_tensors[0], ctx.clockwise)
    return torch.ops.fastdet.roi_align_rotated_backward(grad_output, rois, *options), *[None] * 6


ROUTES = [
    Route("mmcv.ops.box_iou_rotated:box_iou_rotated", _covers_overlaps, _overlaps),
    Route("mmcv.ops.nms:nms_rotated", _covers_nms, _nms),
    *both_passes(
        "mmcv.ops.roi_align_rotated:RoIAlignRotatedFunction", _covers_roi_align, _roi_align, _roi_align_backward
    ),
]
