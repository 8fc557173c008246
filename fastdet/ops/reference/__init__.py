"""Each op in plain PyTorch: its definition, and the oracle of the tests."""

from fastdet.ops.reference.dilated_chain import dilated_conv_chain as dilated_conv_chain
