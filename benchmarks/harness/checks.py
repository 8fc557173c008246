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
    each_image: bool = True  # or else the share is of all images' detections together

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Tolerance":
        if full_precision(device, dtype):
            return cls(score=1e-3, iou=0.99, share=0.95)
        return cls(0.1, 0.7, 0.5, False) if dtype == torch.bfloat16 else cls(0.02, 0.9, 0.75, False)


def check_same_detections(ours: Sequence[Found], theirs: Sequence[Found], tolerance: Tolerance) -> float:
    """The share of the detections that pair up one to one, in the image where that share is lowest or in all together.

    Order is ignored, and a few may go unpaired: rounding settles near ties at the thresholds, at the output limit and
    between overlapping boxes, and one such choice changes what is suppressed next.
    """
    tallies = [
        (_count_pairs(one, other, tolerance), max(len(one["scores"]), len(other["scores"])))
        for one, other in zip(ours, theirs, strict=True)
    ]
    if not tolerance.each_image:
        tallies = [(sum(pairs for pairs, _ in tallies), sum(count for _, count in tallies))]
    for pairs, count in tallies:
        # In a short list a single near tie is a large share.
        if pairs < tolerance.share * count and not (pairs and count - pairs == 1):
            raise Mismatch(
                f"of {count} detections only {pairs} agree in label, in box (IoU {tolerance.iou:g}) "
                f"and in score (within {tolerance.score:g})"
            )
    return min((pairs / count for pairs, count in tallies if count), default=1.0)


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
    free = same.numpy()
    pairs = 0
    for row in free:
        if row.any():
            free[:, row.argmax()] = False
            pairs += 1
    return pairs


def _norm(tensor: Tensor) -> Tensor:
    return tensor.detach().square().sum().sqrt()
