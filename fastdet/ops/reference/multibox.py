"""SSD's losses for each prior, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdet.ops.reference.boxes import box_precision


def multibox_losses(
    deltas: Tensor,
    logits: Tensor,
    priors: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    matches: Tensor,
    *,
    stds: tuple[float, float] = (0.1, 0.2),
) -> tuple[Tensor, Tensor]:
    dtype = box_precision(deltas, logits)
    deltas, logits, priors, gt_boxes = deltas.to(dtype), logits.to(dtype), priors.to(dtype), gt_boxes.to(dtype)
    # One more row, with no class, stands for every match that is out of range.
    positive, rows = matches >= 0, matches.long().clamp(0, gt_boxes.shape[1])
    boxes = F.pad(gt_boxes, (0, 0, 0, 1)).take_along_dim(rows[..., None], 1)
    labels = F.pad(gt_labels.long(), (0, 1), value=-1).gather(1, rows)
    invalid = positive & ((labels < 0) | (labels >= logits.shape[2] - 1))
    classes = torch.where(positive & ~invalid, labels + 1, 0)
    class_losses = -logits.log_softmax(2).gather(2, classes[..., None])[..., 0]

    sizes = priors[:, 2:] - priors[:, :2]
    offsets = ((boxes[..., :2] + boxes[..., 2:]) - (priors[:, :2] + priors[:, 2:])) / 2 / sizes
    wanted = torch.cat([offsets / stds[0], ((boxes[..., 2:] - boxes[..., :2]) / sizes).log() / stds[1]], 2)
    errors = torch.where(positive[..., None], deltas - wanted.detach(), 0)
    box_losses = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").sum(2)
    return class_losses.masked_fill(invalid, torch.nan), box_losses.masked_fill(invalid, torch.nan)
