"""What the routes of torchvision's training share: its targets as a padded batch, its matcher and its box coder."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import _utils

from fastdet import ops
from fastdet.patching.coverage import (
    HALF,
    is_autocast,
    require,
    require_eager,
    require_method,
    require_number,
    require_tensor,
)
from fastdet.patching.padding import Padding, take

UTILS = "torchvision.models.detection._utils"
MATCHER = [f"{UTILS}:Matcher.__call__", f"{UTILS}:Matcher.set_low_quality_matches_"]
ENCODER = [f"{UTILS}:BoxCoder.encode_single", f"{UTILS}:encode_boxes"]
OVERLAP = [
    "torchvision.ops:box_iou",
    *(f"torchvision.ops.boxes:{name}" for name in ("_box_inter_union", "box_area", "_upcast")),
]
INVALID = "a box or a label is not valid"
_LARGEST_ANCHORS = 4096  # the last rows, which are the coarsest level's and between them cover an image


class Truth:
    """A batch's `boxes [B, G, 4]`."""

    def __init__(self, targets: Sequence[Mapping[str, Tensor]]) -> None:
        self.targets = targets
        self.padding = Padding([len(target["boxes"]) for target in targets], targets[0]["boxes"].device)
        self.boxes = self.padding([target["boxes"] for target in targets])

    def labels(self) -> Tensor:
        return self.padding([target["labels"] for target in self.targets])

    def boxes_of(self, matches: Tensor) -> Tensor:
        return take(self.boxes, matches.clamp(min=0))

    def have_area(self) -> Tensor:
        return (self.boxes[..., 2:] > self.boxes[..., :2]).all() & self.boxes.isfinite().all()

    def are_reached(self, anchors: Tensor) -> Tensor:
        """Whether each box has an area and surely overlaps an anchor. The original would match every anchor to one that
        overlaps none."""
        return (ops.box_iou(self.boxes, anchors[:, -_LARGEST_ANCHORS:].float()).amax(2) > 0).all() & self.have_area()

    def match(self, matcher: Any, priors: Tensor) -> Tensor:
        """A prior that a box forces is matched to its own best box, which may be another one."""
        given = priors.float(), self.boxes, self.padding.counts
        thresholds = {"positive_iou": matcher.high_threshold, "negative_iou": matcher.low_threshold}
        if not matcher.allow_low_quality_matches:
            return ops.match_priors(*given, **thresholds)
        matches = ops.match_priors(*given, **thresholds, force="best")
        return matches.where(matches < 0, ops.match_priors(*given, positive_iou=0, negative_iou=0))


def single_precision(tensor: Any) -> tuple[torch.dtype, ...]:
    """The dtypes of a network's outputs and anchors for which the original's losses are in fp32."""
    return (torch.float32, *HALF) if is_autocast(tensor) else (torch.float32,)


def require_targets(targets: Any, labelled: bool = True) -> None:
    require_eager()
    require(isinstance(targets, list | tuple), "targets is not a list")
    for target in targets:
        require_tensor("a target's boxes", target["boxes"], (None, 4), (torch.float32,))
        require(not target["boxes"].requires_grad, "the true boxes need a gradient")
        if labelled:
            require_tensor("a target's labels", target["labels"], target["boxes"].shape[:1], (torch.int64,))
    require(any(len(target["boxes"]) for target in targets), "there are no objects")


def require_anchors(anchors: Any, images: int) -> None:
    require(isinstance(anchors, list) and len(anchors) == images, "the images' anchors are not all given")
    for each in anchors:
        require_tensor("each of anchors", each, (len(anchors[0]), 4), single_precision(each))
        require(len(each) > 0 and not each.requires_grad, "there are no anchors, or they need a gradient")


def require_own(instance: Any, owner: type, *methods: str) -> None:
    require(isinstance(instance, owner), f"a part is not a {owner.__name__}")
    for method in methods:
        require_method(instance, owner, method)


def require_matcher(matcher: Any, owner: type = _utils.Matcher) -> None:
    require_own(matcher, owner, "__call__", "set_low_quality_matches_")
    require_number("low_threshold", matcher.low_threshold, 0)
    require_number("high_threshold", matcher.high_threshold, matcher.low_threshold)
    require((matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS) == (-1, -2), "the matcher has other codes")


def require_coder(coder: Any) -> None:
    require_own(coder, _utils.BoxCoder, "encode", "encode_single", "decode_single")
    x, y, width, height = coder.weights
    require(x == y > 0 and width == height > 0, "the box coder weights the two axes differently")


def stds_of(coder: Any) -> tuple[float, float]:
    return 1 / coder.weights[0], 1 / coder.weights[2]
