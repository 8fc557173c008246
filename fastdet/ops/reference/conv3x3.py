"""The 3×3 convolution in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def conv3x3(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """A stride-1, padding-1 convolution, and a ReLU if asked."""
    output = F.conv2d(input, weight, bias, padding=1)
    return output.relu_() if relu else output
