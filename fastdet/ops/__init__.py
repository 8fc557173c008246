"""Detection ops, each a CUDA kernel and a C++ kernel behind one torch op."""

from fastdet.ops.ciou import complete_box_iou_loss as complete_box_iou_loss
from fastdet.ops.conv3x3 import conv3x3 as conv3x3
from fastdet.ops.conv3x3 import pack_conv3x3 as pack_conv3x3
from fastdet.ops.decode import decode_boxes as decode_boxes
from fastdet.ops.dilated_chain import ChainImplementation as ChainImplementation
from fastdet.ops.dilated_chain import dilated_conv_chain as dilated_conv_chain
from fastdet.ops.epilogue import conv_epilogue as conv_epilogue
from fastdet.ops.matching import hard_negative_mask as hard_negative_mask
from fastdet.ops.matching import match_priors as match_priors
from fastdet.ops.multibox import multibox_losses as multibox_losses
from fastdet.ops.nms import batched_nms as batched_nms
from fastdet.ops.nms import multiclass_nms as multiclass_nms
from fastdet.ops.nms import nms as nms
from fastdet.ops.nms import soft_nms as soft_nms
from fastdet.ops.reference.dilated_chain import ChainLayer as ChainLayer
from fastdet.ops.reference.dilated_chain import ChainNorm as ChainNorm
from fastdet.ops.reference.epilogue import FrozenNorm as FrozenNorm
from fastdet.ops.reference.matching import BACKGROUND as BACKGROUND
from fastdet.ops.reference.matching import IGNORED as IGNORED
from fastdet.ops.roi_align import RoIAlign as RoIAlign
from fastdet.ops.roi_align import multiscale_roi_align as multiscale_roi_align
from fastdet.ops.roi_align import roi_align as roi_align
from fastdet.ops.upsample_concat import upsample_concat as upsample_concat
