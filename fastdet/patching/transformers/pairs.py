"""The queries of all decoder layers, beside the true boxes that they learn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.padding import take

Layer = Mapping[str, Any]  # one layer's outputs


def stacked(layers: Sequence[Layer], name: str) -> Tensor:
    return torch.stack([layer[name] for layer in layers])


def corners(boxes: Tensor) -> Tensor:
    """From `(cx, cy, w, h)`."""
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - halves, centres + halves], -1)


@dataclass
class Pairs:
    """For L layers, B images, Q queries, C classes and N pairs an image. Boxes are `(cx, cy, w, h)`."""

    logits: Tensor  # [L, B, Q, C]
    boxes: Tensor  # [L, B, Q, 4]
    queries: Tensor  # [L, B, N], negative where there is no pair
    truth: Tensor  # [B, N, 4]
    labels: Tensor  # [B, N]
    count: int  # of the pairs in a layer

    def of_layers(self, span: slice) -> "Pairs":
        return replace(self, logits=self.logits[span], boxes=self.boxes[span], queries=self.queries[span])

    @cached_property
    def is_real(self) -> Tensor:
        return self.queries >= 0

    @cached_property
    def true_corners(self) -> Tensor:
        return corners(self.truth)

    @cached_property
    def _rows(self) -> Tensor:
        return self.queries.clamp(min=0)

    @cached_property
    def _boxes(self) -> Tensor:
        return self.by_pair(self.boxes)

    @cached_property
    def _corners(self) -> Tensor:
        return corners(self._boxes)

    def by_pair(self, values: Tensor) -> Tensor:
        """`[L, B, N, D]`, from the queries' `values [L, B, Q, D]`."""
        return take(values, self._rows)

    def by_query(self, values: Tensor, fill: Any) -> Tensor:
        """`[L, B, Q]`, from the pairs' `values`, or `fill` for a query in no pair."""
        size = self.logits.shape[2]
        spread = values.new_full((*self.queries.shape[:2], size + 1), fill)
        return spread.scatter_(2, self.queries.where(self.is_real, size), values.expand_as(self.queries))[..., :size]

    def overlaps(self) -> Tensor:
        """The IoU `[L, B, N]` of each pair, with no gradient, and 0 where there is none."""
        matrix = ops.box_iou(self._corners.detach(), self.true_corners)
        return matrix.diagonal(dim1=2, dim2=3).where(self.is_real, 0)

    def box_losses(self) -> dict[str, Tensor]:
        """Each layer's sums `[L]`. Boxes are in units of the image, so the usual `eps` would be a real area."""
        distances = (self._boxes - self.truth).abs().where(self.is_real[..., None], 0)
        giou = ops.generalized_box_iou_loss(self._corners, self.true_corners, eps=1e-30, weight=self.is_real)
        return {"loss_bbox": distances.sum((1, 2, 3)), "loss_giou": giou.sum((1, 2))}
