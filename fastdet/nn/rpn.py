"""The region proposal network."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdet import ops
from fastdet.nn.boxes import BoxCoder, Targets, as_rois, at_least_float, has_area, is_filled, take_rows
from fastdet.nn.constant import Constant
from fastdet.nn.conv import Conv
from fastdet.nn.heads import as_rows, initialize_predictor
from fastdet.nn.losses import Normalizer, assign, at_least_one, sample, smooth_l1_sum
from fastdet.nn.priors import Shapes, centred_boxes
from fastdet.nn.streams import parallel_map


class RegionProposalNetwork(nn.Module):
    """Predicts four deltas and an objectness logit for every anchor. Anchors are centred on their cell's corner.

    `strides` must double from level to level.
    """

    coder = BoxCoder()

    def __init__(self, channels: int, shapes: Shapes, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.anchors_per_cell = len(shapes[0])
        self.cell_anchors = Constant([centred_boxes(level) for level in shapes])
        self.cell_windows = Constant([[[-stride, -stride, 2 * stride, 2 * stride]] for stride in strides])
        self.cell_steps = Constant([[[stride, 0] * 2, [0, stride] * 2] for stride in strides])
        self.conv = Conv(channels, channels, 3, padding=1)
        self.predictor = Conv(channels, 5 * self.anchors_per_cell, 1)
        initialize_predictor(self.predictor)

    def anchors(self, levels: list[Tensor]) -> list[Tensor]:
        """Each level's anchors, `[H × W × A, 4]`."""
        return self._tile(self.cell_anchors.value, levels)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Each level's predictions, `[B, H × W × A, 5]`."""
        return parallel_map(lambda x: as_rows(self.predictor(self.conv(x, relu=True)), 5), levels)

    @torch.no_grad()
    def propose(
        self, levels: list[Tensor], image_sizes: Tensor, count: int, per_level: int = 0, iou: float = 0.7
    ) -> tuple[Tensor, Tensor]:
        """The best `count` boxes `[B, count, 4]` that survive NMS within their level, and which rows are real.

        Each level enters its best `per_level` boxes, by default `count`.
        """
        per_level = per_level or count
        best = parallel_map(partial(_best_rows, count=per_level), self(levels), self.anchors(levels))
        rows, anchors = (torch.stack(column, 2).flatten(1, 2) for column in zip(*best, strict=True))
        boxes = self.coder.decode(rows[..., :4], anchors, image_sizes)
        scores = torch.where(has_area(boxes), at_least_float(rows[..., 4]).sigmoid(), 0)
        boxes, _, _, counts = ops.multiclass_nms(  # levels stand for classes
            boxes.unflatten(1, (per_level, len(levels))),
            scores.unflatten(1, (per_level, len(levels))),
            score_threshold=0.0,
            iou_threshold=iou,
            max_detections=count,
            min_score=0.0,
        )
        return boxes, is_filled(counts, count)

    def loss(
        self,
        levels: list[Tensor],
        targets: Targets,
        image_sizes: Tensor,
        samples: int,
        border_anchors: bool = False,
        normalizer: Normalizer = at_least_one,
    ) -> dict[str, Tensor]:
        """Binary cross-entropy and Smooth L1 on `samples` anchors an image, up to half of them positive."""
        anchors = torch.cat(self.anchors(levels))
        usable = _usable(anchors, image_sizes, border_anchors)
        anchors = torch.where(usable[..., None], anchors, 0)  # a point overlaps nothing, so no box is forced on it
        matches = ops.match_priors(
            anchors, targets.boxes, targets.counts, positive_iou=0.7, negative_iou=0.3, force="best", min_iou=0.3
        )
        keys = torch.rand(usable.shape[1], device=usable.device)
        indices, matches = sample(torch.where(usable, matches, ops.IGNORED), keys, samples, positive_fraction=0.5)
        rows = at_least_float(self.predict_at(levels, indices))
        positive, counted = matches >= 0, matches != ops.IGNORED
        losses = F.binary_cross_entropy_with_logits(rows[..., 4], positive.to(rows.dtype), reduction="none")
        wanted = self.coder.encode(assign(targets, matches)[0], take_rows(anchors, indices))
        divisor = normalizer(counted.sum())
        return {
            "rpn_class": torch.where(counted, losses, 0).sum() / divisor,
            "rpn_box": smooth_l1_sum(rows[..., :4], wanted, positive, beta=1 / 9) / divisor,
        }

    def predict_at(self, levels: list[Tensor], indices: Tensor) -> Tensor:
        """The rows `indices[B, K]` of `torch.cat(self(levels), 1)`, computed from their own 3×3 windows alone.

        The loss reads a few hundred anchors out of hundreds of thousands, so a backward pass through the whole maps
        would multiply almost nothing but zeros. RoIAlign cuts the windows, as its gradient is reproducible.
        """
        cells = indices // self.anchors_per_cell
        windows = torch.cat(self._tile(self.cell_windows.value, levels))[cells]
        rois = as_rois(windows, torch.ones_like(cells, dtype=torch.bool))
        finest = 2 * self.strides[0]  # sends a window, three strides wide, to its own level
        patches = ops.multiscale_roi_align(levels, rois, 3, self.strides, sampling_ratio=1, finest_scale=finest)
        # RoIAlign repeats the map's edge where the convolution pads with zeros.
        inside = torch.cat([F.unfold(x.new_ones(1, 1, *x.shape[2:]), 3, padding=1)[0].T for x in levels])
        patches = patches.permute(0, 2, 3, 1) * inside[cells].view(-1, 3, 3, 1)
        hidden = F.linear(patches.flatten(1), self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias)
        rows = F.linear(hidden.relu(), self.predictor.weight.flatten(1), self.predictor.bias)
        slots = (indices % self.anchors_per_cell).view(-1, 1)
        return take_rows(rows.unflatten(1, (self.anchors_per_cell, 5)), slots).view(*indices.shape, 5)

    def _tile(self, cell_boxes: Tensor, levels: list[Tensor]) -> list[Tensor]:
        """Each level's `cell_boxes` over its map, row by row, in two launches a level."""
        cells = torch.arange(levels[0].shape[2] + levels[0].shape[3], dtype=cell_boxes.dtype, device=cell_boxes.device)[
            :, None, None
        ]
        return [
            boxes.addcmul(cells[: x.shape[3]], steps[0]).addcmul(cells[: x.shape[2], None], steps[1]).flatten(0, 2)
            for boxes, steps, x in zip(cell_boxes, self.cell_steps.value, levels, strict=True)
        ]


def _best_rows(predictions: Tensor, anchors: Tensor, count: int) -> list[Tensor]:
    """A level's `count` likeliest predictions, and their anchors. Padding decodes to a point, which is dropped."""
    indices = predictions[..., 4].topk(min(count, anchors.shape[0])).indices
    best, spare = [take_rows(predictions, indices), anchors[indices]], count - indices.shape[1]
    return [F.pad(rows, (0, 0, 0, spare)) for rows in best] if spare > 0 else best


def _usable(anchors: Tensor, image_sizes: Tensor, border_anchors: bool) -> Tensor:
    """`[B, P]`: the anchors wholly inside each image or, with `border_anchors`, those whose centre is."""
    limits = image_sizes.flip(-1)[:, None]
    if border_anchors:
        return (anchors[:, :2] + anchors[:, 2:] < 2 * limits).all(-1)
    return ((anchors[:, :2] >= 0) & (anchors[:, 2:] < limits)).all(-1)
