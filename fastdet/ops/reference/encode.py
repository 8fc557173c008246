"""Box encoding, one torch op at a time."""

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import in_box_precision


def encode_boxes(boxes: Tensor, priors: Tensor, *, stds: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    """See `fastdet.ops.encode_boxes`."""
    boxes, priors = in_box_precision(boxes, priors)
    shifts, sizes = boxes - priors, priors[..., 2:] - priors[..., :2]
    offsets = (shifts[..., :2] + shifts[..., 2:]) / (2 * stds[0] * sizes)
    return torch.cat([offsets, ((boxes[..., 2:] - boxes[..., :2]) / sizes).log() / stds[1]], -1)
