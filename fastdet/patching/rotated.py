"""What the routes of rotated boxes share, for torchvision and mmcv alike."""

import torch
from torch import Tensor


def as_clipped(boxes: Tensor, per_unit: float) -> Tensor:
    """`boxes [N, 5]` as their kernels read them, with an angle that is `per_unit` of our radians for each of its units.

    Those kernels give no area to a box with one negative side, where fastdet takes the side's size.
    """
    x, y, width, height, angle = boxes.detach().unbind(1)
    return torch.stack([x, y, width * (width * height > 0), height, angle * per_unit], dim=1)
