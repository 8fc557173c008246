"""Blocks, priors, box coding and losses."""

from fastdet.nn.dilated_chain import DilatedConvChain as DilatedConvChain
