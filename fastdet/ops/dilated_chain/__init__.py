"""AFE-SSD's densely connected dilated convolutions, fused so that no wide intermediate is stored."""

from fastdet.ops.dilated_chain.frozen import FrozenChain as FrozenChain
from fastdet.ops.dilated_chain.function import ChainImplementation as ChainImplementation
from fastdet.ops.dilated_chain.function import dilated_conv_chain as dilated_conv_chain
