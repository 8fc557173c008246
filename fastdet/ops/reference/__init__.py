"""Each op in plain PyTorch: its definition, and the oracle of the tests."""

from fastdet.ops.reference.box_iou import box_iou as box_iou
from fastdet.ops.reference.box_iou import complete_box_iou as complete_box_iou
from fastdet.ops.reference.box_iou import distance_box_iou as distance_box_iou
from fastdet.ops.reference.box_iou import generalized_box_iou as generalized_box_iou
from fastdet.ops.reference.conv3x3 import conv3x3 as conv3x3
from fastdet.ops.reference.decode import decode_boxes as decode_boxes
from fastdet.ops.reference.deformable_attention import deformable_attention as deformable_attention
from fastdet.ops.reference.dilated_chain import dilated_conv_chain as dilated_conv_chain
from fastdet.ops.reference.epilogue import conv_epilogue as conv_epilogue
from fastdet.ops.reference.focal_loss import sigmoid_focal_loss as sigmoid_focal_loss
from fastdet.ops.reference.iou_loss import complete_box_iou_loss as complete_box_iou_loss
from fastdet.ops.reference.iou_loss import distance_box_iou_loss as distance_box_iou_loss
from fastdet.ops.reference.iou_loss import generalized_box_iou_loss as generalized_box_iou_loss
from fastdet.ops.reference.matching import hard_negative_mask as hard_negative_mask
from fastdet.ops.reference.matching import match_priors as match_priors
from fastdet.ops.reference.multibox import multibox_losses as multibox_losses
from fastdet.ops.reference.nms import batched_nms as batched_nms
from fastdet.ops.reference.nms import multiclass_nms as multiclass_nms
from fastdet.ops.reference.nms import nms as nms
from fastdet.ops.reference.nms import soft_nms as soft_nms
from fastdet.ops.reference.prepare_images import prepare_images as prepare_images
from fastdet.ops.reference.roi_align import multiscale_roi_align as multiscale_roi_align
from fastdet.ops.reference.roi_align import roi_align as roi_align
from fastdet.ops.reference.upsample_concat import upsample_concat as upsample_concat
