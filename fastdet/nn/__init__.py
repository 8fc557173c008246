"""Blocks, priors, box coding and losses: what a detector is built from."""

from fastdet.nn.backbones import Backbone, Stages
from fastdet.nn.boxes import BoxCoder
from fastdet.nn.constant import Constant
from fastdet.nn.conv import Conv, ConvSequence, conv_block
from fastdet.nn.dilated_chain import DilatedConvChain
from fastdet.nn.heads import MultiboxHead
from fastdet.nn.losses import multibox_loss
from fastdet.nn.priors import centred_boxes, tile_boxes

__all__ = [
    "Backbone",
    "BoxCoder",
    "Constant",
    "Conv",
    "ConvSequence",
    "DilatedConvChain",
    "MultiboxHead",
    "Stages",
    "centred_boxes",
    "conv_block",
    "multibox_loss",
    "tile_boxes",
]
