"""Box decoding, one torch op at a time."""

import math

import torch
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision

MAX_LOG_SCALE = math.log(1000 / 16)


def decode_boxes(
    deltas: Tensor,
    priors: Tensor,
    image_sizes: Tensor | None = None,
    *,
    stds: tuple[float, float] = (1.0, 1.0),
    limit_shrink: bool = True,
) -> Tensor:
    dtype = box_precision(deltas, priors)
    deltas, priors = deltas.to(dtype), priors.to(dtype)
    sizes = priors[..., 2:] - priors[..., :2]
    centres = 0.5 * (priors[..., :2] + priors[..., 2:]) + deltas[..., :2] * stds[0] * sizes
    log_scales = (deltas[..., 2:] * stds[1]).clamp(-MAX_LOG_SCALE if limit_shrink else None, MAX_LOG_SCALE)
    halves = 0.5 * sizes * log_scales.exp()
    boxes = torch.cat([centres - halves, centres + halves], -1)
    if image_sizes is None:
        return boxes
    return boxes.clamp(min=0).clamp(max=image_sizes.flip(-1).repeat(1, 2)[:, None].to(dtype))
