"""Box coding and the padded batches that hold boxes. Boxes are `(x1, y1, x2, y2)` in pixels, with no +1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet import ops


class Detections(NamedTuple):
    """A batch's detections, best first. Rows past `counts[b]` hold zeros and label -1.

    Attributes:
        boxes: `[B, K, 4]` fp32, as `(x1, y1, x2, y2)` in the batch's pixels. `K` is the model's `max_detections`.
        scores: `[B, K]` fp32. From an fp64 model, both are fp64.
        labels: `[B, K]` int64, from 0.
        counts: `[B]` int64.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    counts: Tensor


class Targets(NamedTuple):
    """A batch's ground truth. Rows past `counts[b]` are padding and may hold anything.

    Attributes:
        boxes: `[B, G, 4]` fp32, as `(x1, y1, x2, y2)` in the batch's pixels.
        labels: `[B, G]` int64, from 0.
        counts: `[B]` int64.
    """

    boxes: Tensor
    labels: Tensor
    counts: Tensor

    @classmethod
    def pad(cls, targets: Sequence[Mapping[str, Tensor]]) -> "Targets":
        """Stacks `targets`, a dict of `boxes [N, 4]` and `labels [N]` for each image, to the length of the longest."""
        boxes = pad_sequence([target["boxes"].reshape(-1, 4).float() for target in targets], batch_first=True)
        labels = pad_sequence([target["labels"].long() for target in targets], batch_first=True)
        return cls(boxes, labels, torch.tensor([len(target["labels"]) for target in targets], device=boxes.device))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Targets":
        """The targets on `device`. `non_blocking` is as for `Tensor.to`."""
        return Targets(*(tensor.to(device, non_blocking=non_blocking) for tensor in self))


class Candidates(NamedTuple):
    """What a network predicts, before decoding and suppression.

    Attributes:
        priors: `[N, 4]` or `[B, N, 4]`: the boxes that `deltas` move, in the batch's pixels.
        deltas: `[B, N, 4]`, float, as the model's `coder` encodes them.
        logits: `[B, N, 1 + classes]`, float, with the background first.
        image_sizes: `[B, 2]` int64: each image's `(height, width)`.
    """

    priors: Tensor
    deltas: Tensor
    logits: Tensor
    image_sizes: Tensor


@dataclass(frozen=True)
class BoxCoder:
    """Encodes a box as its centre's offset from a prior's and the log of its relative size.

    Attributes:
        centre_std: The standard deviation that divides the offsets, which are in units of the prior's size.
        size_std: The standard deviation that divides the log sizes.
        limit_shrink: Decoding grows a side by at most 62.5 times. With this it also shrinks one by at most that much.
    """

    centre_std: float = 1.0
    size_std: float = 1.0
    limit_shrink: bool = True

    def encode(self, boxes: Tensor, priors: Tensor) -> Tensor:
        """The deltas `[..., 4]` that move `priors` to `boxes`. Both are float `[..., 4]`, and broadcast."""
        centres, sizes = _centres_and_sizes(boxes)
        prior_centres, prior_sizes = _centres_and_sizes(priors)
        offsets = (centres - prior_centres) / prior_sizes
        return torch.cat([offsets / self.centre_std, (sizes / prior_sizes).log() / self.size_std], -1)

    def decode(self, deltas: Tensor, priors: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """Boxes `[B, N, 4]`, by `fastdet.ops.decode_boxes`.

        Args:
            deltas: `[B, N, 4]`, float.
            priors: `[N, 4]` or `[B, N, 4]`.
            image_sizes: `[B, 2]` integers, the `(height, width)` that each image's boxes are clipped to.
        """
        stds = self.centre_std, self.size_std
        return ops.decode_boxes(deltas, priors, image_sizes, stds=stds, limit_shrink=self.limit_shrink)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return 0.5 * (boxes[..., :2] + boxes[..., 2:]), boxes[..., 2:] - boxes[..., :2]


def at_least_float(tensor: Tensor) -> Tensor:
    """Half precision resolves a pixel only up to 2,048 (256 in bf16), so boxes and scores use at least fp32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clips `[B, N, 4]` boxes to each image's `(height, width)`."""
    return torch.minimum(boxes.clamp(min=0), image_sizes.flip(-1).repeat(1, 2)[:, None].to(boxes.dtype))


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


def take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[b, indices[b, k]]`, for rows `[B, N, D]` and indices `[B, K]`."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))


def is_filled(counts: Tensor, length: int) -> Tensor:
    """`[B, length]`: which rows of a padded tensor are real."""
    return torch.arange(length, device=counts.device) < counts[:, None]


def as_rois(boxes: Tensor, valid: Tensor) -> Tensor:
    """`[B × N, 5]` RoIs from `[B, N, 4]` boxes. Rows that are not `valid` get image -1, which RoIAlign skips."""
    images = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)[:, None]
    return torch.cat([torch.where(valid, images, -1)[..., None], boxes], -1).flatten(0, 1)
