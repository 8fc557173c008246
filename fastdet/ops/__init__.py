"""Detection ops, each a CUDA kernel and a C++ kernel behind one torch op."""

from fastdet.ops.conv3x3 import conv3x3 as conv3x3
from fastdet.ops.conv3x3 import pack_conv3x3 as pack_conv3x3
from fastdet.ops.dilated_chain import ChainImplementation as ChainImplementation
from fastdet.ops.dilated_chain import dilated_conv_chain as dilated_conv_chain
from fastdet.ops.reference.dilated_chain import ChainLayer as ChainLayer
from fastdet.ops.reference.dilated_chain import ChainNorm as ChainNorm
