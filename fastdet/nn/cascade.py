"""Cascade R-CNN's three box heads, each refining the boxes of the one before at a stricter IoU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.boxes import BoxCoder, Candidates, Targets, as_rois, at_least_float, clip_boxes, is_filled, take_rows
from fastdet.nn.heads import BoxHead
from fastdet.nn.losses import Normalizer, assign, at_least_one, class_losses, sample, smooth_l1_sum

ROI_SIZE = 7


class Stage(NamedTuple):
    iou: float
    coder: BoxCoder
    weight: float


STAGES = (
    Stage(0.5, BoxCoder(0.1, 0.2), 1.0),
    Stage(0.6, BoxCoder(0.05, 0.1), 0.5),
    Stage(0.7, BoxCoder(0.033, 0.067), 0.25),
)


class CascadeHead(nn.Module):
    """Takes pyramid levels at `strides` and padded proposals `[B, N, 4]`, of which the `valid` rows are real."""

    def __init__(self, channels: int, width: int, num_classes: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.stages = nn.ModuleList(BoxHead(channels, ROI_SIZE, width, num_classes) for _ in STAGES)

    def forward(self, levels: list[Tensor], boxes: Tensor, valid: Tensor, image_sizes: Tensor) -> Candidates:
        """The last stage's boxes and deltas, with the mean of the three stages' logits."""
        all_logits = []
        for index, stage in enumerate(STAGES):
            deltas, logits = self._predict(index, levels, boxes, valid)
            all_logits.append(logits)
            if index + 1 < len(STAGES):
                boxes = stage.coder.decode(deltas, boxes, image_sizes)
        logits = torch.stack(all_logits).mean(0)
        possible = valid[..., None] | (torch.arange(logits.shape[-1], device=logits.device) == 0)
        return Candidates(boxes, deltas, torch.where(possible, logits, -torch.inf), image_sizes)

    def loss(
        self,
        levels: list[Tensor],
        boxes: Tensor,
        valid: Tensor,
        targets: Targets,
        image_sizes: Tensor,
        samples: int,
        ciou_weight: float | None = None,
        normalizer: Normalizer = at_least_one,
    ) -> dict[str, Tensor]:
        """Each stage's cross-entropy and box loss: CIoU on decoded boxes, or Smooth L1 without a `ciou_weight`."""
        losses = {}
        for index, stage in enumerate(STAGES):
            boxes, matches, is_truth = _sample_rois(boxes, valid, targets, stage.iou, samples)
            positive, counted = matches >= 0, matches != ops.IGNORED
            deltas, logits = self._predict(index, levels, boxes, counted)
            truth, classes = assign(targets, matches)
            refined = stage.coder.decode(deltas, boxes)
            if ciou_weight is None:
                box_loss = smooth_l1_sum(deltas, stage.coder.encode(truth, boxes), positive)
            else:
                weight = positive.flatten().to(refined.dtype) * ciou_weight
                box_loss = ops.complete_box_iou_loss(refined.flatten(0, 1), truth.flatten(0, 1), "sum", weight=weight)
            scale = stage.weight / normalizer(counted.sum())
            losses[f"stage{index + 1}_class"] = torch.where(counted, class_losses(logits, classes), 0).sum() * scale
            losses[f"stage{index + 1}_box"] = box_loss * scale
            boxes, valid = clip_boxes(refined.detach(), image_sizes), counted & ~is_truth
        return losses

    def _predict(self, index: int, levels: list[Tensor], boxes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        pooled = ops.multiscale_roi_align(levels[: len(self.strides)], as_rois(boxes, valid), ROI_SIZE, self.strides)
        deltas, logits = (at_least_float(rows).unflatten(0, valid.shape) for rows in self.stages[index](pooled))
        return deltas, logits


def _sample_rois(boxes: Tensor, valid: Tensor, targets: Targets, iou: float, count: int) -> tuple[Tensor, ...]:
    """Draws from the true boxes and the proposals. Returns the boxes, their matches, and which are true boxes."""
    truths = targets.boxes.shape[1]
    # The true boxes' keys step by the golden ratio from one draw, so that their padding uses up no random numbers.
    draws = torch.rand(1 + boxes.shape[1], device=boxes.device)
    keys = torch.cat([(draws[0] + 0.618034 * torch.arange(truths, device=boxes.device)) % 1, draws[1:]])
    valid = torch.cat([is_filled(targets.counts, truths) & targets.boxes.isfinite().all(-1), valid], 1)
    boxes = torch.where(valid[..., None], torch.cat([targets.boxes, boxes], 1), 0)
    matches = ops.match_priors(boxes, targets.boxes, targets.counts, positive_iou=iou, negative_iou=iou)
    indices, matches = sample(torch.where(valid, matches, ops.IGNORED), keys, count, positive_fraction=0.25)
    return take_rows(boxes, indices), matches, indices < truths
