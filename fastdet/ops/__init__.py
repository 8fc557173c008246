"""Detection ops, each a CUDA kernel and a C++ kernel behind one torch op.

Boxes are `(x1, y1, x2, y2)`, and a width is `x2 - x1`. Rotated boxes are `(cx, cy, w, h, angle)`. "Float" is fp32,
fp16, bf16 or fp64. `BACKGROUND` (-1) and `IGNORED` (-2) are what `match_priors` gives a prior with no box, and
`UNSOLVED` (-2) is what `linear_assignment` gives the boxes of a problem that it cannot solve. The pages in docs/ops
have definitions and limits.
"""

from fastdet.ops import _onnx
from fastdet.ops.box_iou import box_iou, complete_box_iou, distance_box_iou, generalized_box_iou
from fastdet.ops.box_iou_rotated import box_iou_rotated, probiou_loss
from fastdet.ops.conv3x3 import conv3x3, pack_conv3x3
from fastdet.ops.decode import decode_boxes
from fastdet.ops.deformable_attention import deformable_attention
from fastdet.ops.dense_assignment import dynamic_k_assign, task_aligned_assign
from fastdet.ops.dilated_chain import ChainImplementation, dilated_conv_chain
from fastdet.ops.encode import encode_boxes
from fastdet.ops.epilogue import conv_epilogue
from fastdet.ops.focal_loss import sigmoid_focal_loss
from fastdet.ops.iou_loss import complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss
from fastdet.ops.linear_assignment import linear_assignment
from fastdet.ops.matching import hard_negative_mask, match_priors, sample_matches
from fastdet.ops.multibox import multibox_losses
from fastdet.ops.nms import batched_nms, multiclass_nms, nms, soft_nms
from fastdet.ops.nms_rotated import multiclass_nms_rotated, nms_rotated
from fastdet.ops.prepare_images import prepare_images
from fastdet.ops.reference.dilated_chain import ChainLayer, ChainNorm
from fastdet.ops.reference.epilogue import FrozenNorm
from fastdet.ops.reference.linear_assignment import UNSOLVED
from fastdet.ops.reference.matching import BACKGROUND, IGNORED
from fastdet.ops.roi_align import RoIAlign, multiscale_roi_align, roi_align
from fastdet.ops.roi_align_rotated import roi_align_rotated
from fastdet.ops.upsample_concat import upsample_concat

__all__ = [
    "BACKGROUND",
    "IGNORED",
    "UNSOLVED",
    "ChainImplementation",
    "ChainLayer",
    "ChainNorm",
    "FrozenNorm",
    "RoIAlign",
    "batched_nms",
    "box_iou",
    "box_iou_rotated",
    "complete_box_iou",
    "complete_box_iou_loss",
    "conv3x3",
    "conv_epilogue",
    "decode_boxes",
    "deformable_attention",
    "dilated_conv_chain",
    "distance_box_iou",
    "distance_box_iou_loss",
    "dynamic_k_assign",
    "encode_boxes",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "hard_negative_mask",
    "linear_assignment",
    "match_priors",
    "multibox_losses",
    "multiclass_nms",
    "multiclass_nms_rotated",
    "multiscale_roi_align",
    "nms",
    "nms_rotated",
    "pack_conv3x3",
    "prepare_images",
    "probiou_loss",
    "roi_align",
    "roi_align_rotated",
    "sample_matches",
    "sigmoid_focal_loss",
    "soft_nms",
    "task_aligned_assign",
    "upsample_concat",
]

_onnx.register()
