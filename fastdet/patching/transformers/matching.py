"""The matchers of the DETRs that predict boxes, and the pairwise GIoU of all matchers and losses."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet import ops
from fastdet.patching.coverage import (
    FLOATS,
    FULL,
    Uncovered,
    is_autocast,
    require,
    require_eager,
    require_integer,
    require_number,
    require_row_major,
    require_tensor,
    same_under_autocast,
)
from fastdet.patching.padding import Padding
from fastdet.patching.routes import Route

Focal = tuple[float, float] | None

DETR = "transformers.loss.loss_for_object_detection"
DEFORMABLE = "transformers.loss.loss_deformable_detr"
RT_DETR = "transformers.loss.loss_rt_detr"
LW_DETR = "transformers.loss.loss_lw_detr"
MATCHERS = (
    (DETR, "HungarianMatcher"),
    (DEFORMABLE, "DeformableDetrHungarianMatcher"),
    (RT_DETR, "RTDetrHungarianMatcher"),
)
FOCAL = (0.25, 2.0)  # α and γ, where a matcher has them written into its code
INVALID = "a box, a label or a cost is not valid"
GIOU_HELPERS = [f"{DETR}:{name}" for name in ("box_iou", "box_area", "_upcast")]


def _covers_giou(boxes1: Any, boxes2: Any) -> None:
    require_eager()
    require_tensor("boxes2", boxes2, (None, 4), FULL)
    require_tensor("boxes1", boxes1, (None, 4), same_under_autocast(boxes2))
    require_row_major("boxes1", boxes1)
    require_row_major("boxes2", boxes2)


def _generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Any:
    """The original raises for inverted or NaN boxes, which is how a run learns that it has diverged."""
    if not ((boxes1[:, 2:] >= boxes1[:, :2]).all() & (boxes2[:, 2:] > boxes2[:, :2]).all()):
        return Uncovered("a box is inverted or NaN, or one of boxes2 has no area")
    return ops.generalized_box_iou(boxes1, boxes2)


class Truth:
    """A batch's `boxes [B, G, 4]` as `(cx, cy, w, h)`, and `labels [B, G]`."""

    def __init__(self, targets: Sequence[Any]) -> None:
        self.padding = Padding([len(target["boxes"]) for target in targets], targets[0]["boxes"].device)
        self.boxes = self.padding([target["boxes"] for target in targets])
        self.labels = self.padding([target["class_labels"] for target in targets])


def _focal(matcher: Any) -> Focal:
    """The α and γ of a matcher whose class cost is the focal loss."""
    modules = {kind.__module__ for kind in type(matcher).__mro__}
    if RT_DETR in modules:
        return (matcher.alpha, matcher.gamma) if matcher.use_focal_loss else None
    return FOCAL if modules & {DEFORMABLE, LW_DETR} else None


def require_predictions(outputs: Any, images: int) -> None:
    require(isinstance(outputs, Mapping), "outputs is not a mapping")
    logits, boxes = outputs.get("logits"), outputs.get("pred_boxes")
    require_tensor("logits", logits, (images, None, None), FLOATS)
    require_tensor("pred_boxes", boxes, (*logits.shape[:2], 4), same_under_autocast(logits))
    require(logits.numel() > 0, "there are no images, queries or classes")
    require(torch.float32 in same_under_autocast(boxes) or boxes.dtype in FULL, "the outputs are in half precision")


def covers_matcher(self: Any, outputs: Any, targets: Any) -> None:
    require_eager()
    require(isinstance(targets, list | tuple), "targets is not a list")
    require_predictions(outputs, len(targets))
    dtype = torch.promote_types(outputs["pred_boxes"].dtype, torch.float32)
    for target in targets:
        require(isinstance(target, Mapping), "a target is not a mapping")
        require_tensor("a target's boxes", target.get("boxes"), (None, 4), (dtype,))
        require_tensor("a target's class_labels", target.get("class_labels"), (len(target["boxes"]),), (torch.int64,))
    for value in (self.bbox_cost, self.class_cost, self.giou_cost, *(_focal(self) or ())):
        require_number("one of the matcher's weights", value, -1e38)


def solve(matcher: Any, logits: Tensor, boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """Returns each box's query `[L, B, G]` for L layers' predictions, and whether every box, label and cost was valid.

    It costs each image's queries against its own boxes, where the original costs them against the whole batch's.
    Releases differ in what they do with a cost that is not finite, so the original must get such a call.
    """
    known = truth.labels.clamp(0, logits.shape[3] - 1)
    class_cost = _class_cost(logits, known[:, None].expand(*logits.shape[:3], -1), _focal(matcher))
    queries, valid = _solve(matcher, class_cost, boxes, truth)
    return queries, valid & (known == truth.labels).all()


def _solve(matcher: Any, class_cost: Tensor, boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    first, second = map(sys.modules[DETR].center_to_corners_format, (boxes, truth.boxes))
    cost = (
        matcher.bbox_cost * (boxes[..., None, :] - truth.boxes[:, None]).abs_().sum(-1)
        + matcher.class_cost * class_cost
        - matcher.giou_cost * ops.generalized_box_iou(first, second)
    )
    valid = (first[..., 2:] >= first[..., :2]).all() & (second[..., 2:] > second[..., :2]).all()
    queries = ops.linear_assignment(cost.flatten(0, 1), truth.padding.counts.repeat(len(boxes)))
    return queries.unflatten(0, boxes.shape[:2]), valid & cost.isfinite().all()


def as_indices(queries: Tensor, valid: Tensor, group_size: int = 0) -> Any:
    """Turns each box's query in each group `[groups, B, G]` into what a matcher returns, with one synchronisation.

    That is, for each image, the matched queries in ascending order and their boxes, on the CPU.
    """
    found = torch.cat([queries.flatten(), valid[None]]).cpu().numpy()
    if not found[-1]:
        return Uncovered(INVALID)
    indices = []
    for own in found[:-1].reshape(queries.shape).swapaxes(0, 1):
        groups, boxes = np.nonzero(own >= 0)
        matched = own[groups, boxes] + groups * group_size
        order = matched.argsort()
        indices.append((torch.from_numpy(matched[order]), torch.from_numpy(boxes[order])))
    return indices


def _match(self: Any, outputs: Any, targets: Sequence[Any]) -> Any:
    return as_indices(*solve(self, outputs["logits"][None], outputs["pred_boxes"][None], Truth(targets)))


def _covers_groups(self: Any, outputs: Any, targets: Any, group_detr: Any) -> None:
    covers_matcher(self, outputs, targets)
    require_tensor("pred_boxes", outputs["pred_boxes"], None, (torch.float32,))  # the L1 cost is in fp32
    require_integer("group_detr", group_detr, 1)
    require(outputs["logits"].shape[1] % group_detr == 0, "the queries do not divide into the groups")


def _match_groups(self: Any, outputs: Any, targets: Sequence[Any], group_detr: int) -> Any:
    """LW-DETR and RF-DETR match each group of queries to all the boxes, so a group is solved as a layer is."""
    logits, boxes = (outputs[key].unflatten(1, (group_detr, -1)).transpose(0, 1) for key in ("logits", "pred_boxes"))
    return as_indices(*solve(self, logits, boxes, Truth(targets)), logits.shape[2])


def _covers_phrases(self: Any, outputs: Any, targets: Any) -> None:
    covers_matcher(self, outputs, targets)
    require(len(outputs["label_maps"]) == len(targets), "label_maps is for another batch")
    for tokens in outputs["label_maps"]:
        require_tensor("a label map", tokens, (None, outputs["logits"].shape[2]), (torch.int64, *FULL))
        require(torch.result_type(tokens, 1.0) == outputs["logits"].dtype, "a label map has another dtype")
    require(not is_autocast(outputs["logits"]), "under autocast, the original's class cost is in half precision")


def _match_phrases(self: Any, outputs: Any, targets: Sequence[Any]) -> Any:
    """Grounding DINO's class cost is the mean cost of the tokens in a box's phrase."""
    truth, maps = Truth(targets), outputs["label_maps"]
    tokens = truth.padding([own[target["class_labels"]] for own, target in zip(maps, targets, strict=True)])
    class_cost = _focal_cost(outputs["logits"].sigmoid(), *FOCAL) @ (tokens / tokens.sum(-1, keepdim=True)).mT
    return as_indices(*_solve(self, class_cost[None], outputs["pred_boxes"][None], truth))


def _class_cost(logits: Tensor, labels: Tensor, focal: Focal) -> Tensor:
    """Minus the label's probability, or what the focal loss gains if the query is given it."""
    if focal is None:
        return -logits.softmax(-1).gather(-1, labels)
    return _focal_cost(logits.gather(-1, labels).sigmoid(), *focal)


def _focal_cost(p: Tensor, alpha: float, gamma: float) -> Tensor:
    return (1 - alpha) * p**gamma * (1 - p + 1e-8).log() - alpha * (1 - p) ** gamma * (p + 1e-8).log()


def _route(module: str, name: str, covers: Callable[..., None], run: Callable[..., Any]) -> Route:
    return Route(f"{module}:{name}.forward", covers, run, [":generalized_box_iou", *GIOU_HELPERS])


ROUTES = [
    Route(f"{DETR}:generalized_box_iou", _covers_giou, _generalized_box_iou, GIOU_HELPERS),
    *(_route(module, name, covers_matcher, _match) for module, name in MATCHERS),
    _route(LW_DETR, "LwDetrHungarianMatcher", _covers_groups, _match_groups),
    _route("transformers.loss.loss_grounding_dino", "GroundingDinoHungarianMatcher", _covers_phrases, _match_phrases),
]
