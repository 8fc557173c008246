"""Checks that two contenders computed the same thing. Each raises `Mismatch`, and NaN passes none of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import box_iou

Found = dict[str, Tensor]  # one image's boxes, scores and labels


class Mismatch(Exception):
    """Two contenders disagree, so comparing their speed would mean nothing."""


def full_precision(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether convolutions keep all of fp32's bits. By default those on a recent GPU round their operands to TF32."""
    return dtype == torch.float32 and (device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 0))


def check_close(ours: Tensor | Sequence[Tensor], theirs: Tensor | Sequence[Tensor], tolerance: float) -> None:
    """Each pair of tensors has the same shape, and a difference whose norm is within `tolerance` of the peer's."""
    pairs = [(ours, theirs)] if isinstance(ours, Tensor) else zip(ours, theirs, strict=True)
    for one, other in pairs:
        assert isinstance(other, Tensor)
        if one.shape != other.shape:
            raise Mismatch(f"shapes {list(one.shape)} and {list(other.shape)} differ")
        error = _norm(one.float() - other.float()) / _norm(other.float())
        if not error <= tolerance:
            raise Mismatch(f"the relative error is {error:.2g}, above {tolerance:g}")


def check_same_indices(ours: Tensor, theirs: Tensor, slack: float = 0.0) -> None:
    """Both picked the same indices, bar a `slack` share for peers that round IoU differently at the threshold."""
    shared = int(torch.isin(ours.unique(), theirs).sum())
    if shared < (1 - slack) * max(len(ours), len(theirs)):
        raise Mismatch(f"they pick {len(ours)} and {len(theirs)} indices, of which {shared} are shared")


@dataclass(frozen=True)
class Tolerance:
    """When two detections are the same, and what share of all detections must have such a partner."""

    score: float
    iou: float
    share: float

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Tolerance":
        if full_precision(device, dtype):
            return cls(score=1e-3, iou=0.99, share=0.95)
        return cls(score=0.1, iou=0.7, share=0.5) if dtype == torch.bfloat16 else cls(score=0.02, iou=0.9, share=0.75)


def check_same_detections(ours: Sequence[Found], theirs: Sequence[Found], tolerance: Tolerance) -> float:
    """The share of an image's detections that pair up one to one, in the image where that share is lowest.

    Order is ignored, and a few may go unpaired: rounding settles near ties at the thresholds, at the output limit and
    between overlapping boxes, and one such choice changes what is suppressed next.
    """
    lowest = 1.0
    for one, other in zip(ours, theirs, strict=True):
        counts = len(one["scores"]), len(other["scores"])
        pairs = _count_pairs(one, other, tolerance)
        share = pairs / max(counts) if any(counts) else 1.0
        # In a short list a single near tie is a large share.
        if share < tolerance.share and not (pairs and max(counts) - pairs == 1):
            raise Mismatch(
                f"of {counts[0]} and {counts[1]} detections only {pairs} agree in label, in box "
                f"(IoU {tolerance.iou:g}) and in score (within {tolerance.score:g})"
            )
        lowest = min(lowest, share)
    return lowest


def unpad(boxes: Tensor, scores: Tensor, labels: Tensor, counts: Tensor) -> list[Found]:
    """Padded detections as one dict per image."""
    return [
        {"boxes": boxes[image, :count], "scores": scores[image, :count], "labels": labels[image, :count]}
        for image, count in enumerate(counts.tolist())
    ]


def _count_pairs(one: Found, other: Found, tolerance: Tolerance) -> int:
    # Half a pixel all round gives boxes that were clipped flat an IoU with themselves.
    margin = torch.tensor([-0.5, -0.5, 0.5, 0.5])
    same = box_iou(one["boxes"].float().cpu() + margin, other["boxes"].float().cpu() + margin) >= tolerance.iou
    same &= one["labels"].cpu()[:, None] == other["labels"].cpu()
    same &= (one["scores"].float().cpu()[:, None] - other["scores"].float().cpu()).abs() <= tolerance.score
    pairs = 0
    for row in same:
        if row.any():
            same[:, int(row.int().argmax())] = False
            pairs += 1
    return pairs


def _norm(tensor: Tensor) -> Tensor:
    return tensor.detach().square().sum().sqrt()
